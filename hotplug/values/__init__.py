"""Copies and compares the program's values, for tuning and for shadow trials."""
