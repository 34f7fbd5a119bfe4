"""Reads the stacks of running threads safely, and names their frames."""
