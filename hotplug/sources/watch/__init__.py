"""Decides when to scan, from file events or a timer."""
