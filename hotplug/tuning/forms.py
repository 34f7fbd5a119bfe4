"""The form in which workloads and configs are stored, sent and shown."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]
_MAX_DEPTH = 8
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def stored(value: Any, depth: int = 0) -> Any:
    """Reduce a value to tuples, strings, numbers and `None`, which hash and survive JSON."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else repr(float(value))
    if isinstance(value, tuple | list | set | frozenset | Mapping) and depth < _MAX_DEPTH:
        items = value.items() if isinstance(value, Mapping) else value
        parts = [stored(item, depth + 1) for item in items]
        return tuple(sorted(parts, key=repr) if isinstance(value, set | frozenset) else parts)
    if type(value).__module__.startswith("numpy") and not callable(value):
        item = value.item() if hasattr(value, "item") and value.shape == () else None
        return stored(item) if type(item) in (bool, int, float, str) else str(value)
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', None) or ''}.{value.__qualname__}".lstrip(".")
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def stored_config(config: Config) -> dict[str, Any]:
    return {str(name): _without_addresses(stored(value)) for name, value in config.items()}


def is_lasting(form: object) -> bool:
    """Whether a stored form means the same in another process."""
    return not _ADDRESS.search(repr(form))


def _without_addresses(form: Any) -> Any:
    if isinstance(form, tuple):
        return tuple(map(_without_addresses, form))
    return _ADDRESS.sub("", form) if isinstance(form, str) else form


def show(value: object) -> str:
    form = stored(value)
    return form if isinstance(form, str) and form else repr(form)


def show_config(config: Config) -> str:
    return ", ".join(f"{name}={show(value)}" for name, value in stored_config(config).items())


def show_candidate(strategy: str, config: Config) -> str:
    return f"{strategy}({show_config(config)})" if config else strategy


def show_seconds(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            scaled = seconds / size
            return f"{scaled:.3g} {unit}" if scaled < 999 else f"{scaled:.0f} {unit}"
    return f"{seconds * 1e9:.0f} ns"
