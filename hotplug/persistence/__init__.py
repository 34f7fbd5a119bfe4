"""Keeps histories and overrides for processes that start later, as `--state-dir` asks."""
