"""Puts a wrapper in the place of one of the `os` module's functions."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any


def replace_in_os(wrapper: Callable[..., Any]) -> None:
    """`wrapper` must have the name of the function that it wraps, as `functools.wraps` gives it."""
    if not hasattr(os, wrapper.__name__):
        return  # It wraps a stand-in that a test has put there for a while.
    wrapper.__module__ = "os"  # Pickle looks it up there, as for `pool.map(os.system, lines)`.
    if getattr(os, wrapper.__name__) in os.supports_fd:
        os.supports_fd.add(wrapper)
    setattr(os, wrapper.__name__, wrapper)
