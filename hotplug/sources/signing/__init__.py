"""Signed releases: making them, verifying them and loading only what they list."""
