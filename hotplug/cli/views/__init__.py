"""Prints what commands have found."""
