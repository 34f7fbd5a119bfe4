"""Keeps a long run alive through an error, so that a save can still mend it or save its work."""
