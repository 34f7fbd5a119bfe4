"""Counts and times calls."""
