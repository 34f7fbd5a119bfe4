"""Runs the user's program inside the command's process."""
