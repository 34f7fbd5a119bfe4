"""The `variants` decorator: the configs of a strategy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from hotplug.base.errors import UsageError, did_you_mean
from hotplug.hooks.model.params import Kind, Params, params_of

F = TypeVar("F", bound=Callable[..., Any])
MAX_CONFIGS = 1024


def variants(**choices: Iterable[object]) -> Callable[[F], F]:
    """Give a strategy configs: tuning tries every combination of these parameters' values."""
    if not choices:
        raise UsageError("@variants needs values to try, as in @variants(tile=[16, 32])")
    listed = {name: _values(name, values) for name, values in choices.items()}

    def mark(function: F) -> F:
        merged = getattr(function, "hotplug_variants", {}) | listed
        _check_params(merged, params_of(function))
        if math.prod(map(len, merged.values())) > MAX_CONFIGS:
            raise UsageError(f"@variants makes more than {MAX_CONFIGS} configs; list fewer values")
        function.hotplug_variants = merged  # type: ignore[attr-defined]
        return function

    return mark


def _values(name: str, values: Iterable[object]) -> tuple[object, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise UsageError(f"@variants needs a list of values; write {name}=[{values!r}]")
    # The iterable may be endless, so take only one value more than the limit.
    found = tuple(value for _, value in zip(range(MAX_CONFIGS + 1), values, strict=False))
    if not found:
        raise UsageError(f"@variants has no value for {name!r}; list at least one")
    return found


def _check_params(names: dict[str, object], params: Params) -> None:
    named = [param.name for param in params if param.kind in (Kind.EITHER, Kind.KEYWORD)]
    takes_any = any(param.kind is Kind.STARS for param in params)
    for name in names:
        if name not in named and not takes_any:
            advice = did_you_mean(name, named) or f"; add `*, {name}` to its parameters"
            raise UsageError(f"@variants names {name!r}, which the function does not take{advice}")
    first = None
    for param in (param for param in params if param.kind <= Kind.STAR):
        if param.name in names:
            first = first or param.name
        elif first:
            raise UsageError(f"@variants passes {first!r} by name; move it after {param.name!r}")
