"""Gives the imports inside a plugin the versions that belong to its generation."""
