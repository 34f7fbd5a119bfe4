"""Keeps the plugins of a program that runs itself again, by `exec` or as a subprocess."""
