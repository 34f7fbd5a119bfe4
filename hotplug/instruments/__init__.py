"""Instruments: what attaches to a running program to measure it."""
