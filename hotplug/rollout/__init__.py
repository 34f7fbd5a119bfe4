"""Trials: a change answers a share of the calls, and is promoted or rejected on what it does."""
