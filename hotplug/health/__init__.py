"""Tells an operator what is wrong: health checks, stuck calls, and a whole program's counts."""
