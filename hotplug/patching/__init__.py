"""Finds a function of the program, and changes its code in place."""
