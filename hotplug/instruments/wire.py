"""Prepares what instruments give for the control socket, and reads it at the other end.

`json.dumps` holds the GIL until it is done, which for the stacks of thousands of threads takes
most of a second. But it calls `items` and `__iter__` on subclasses of dict and list. So the outer
levels of a value are copied into subclasses whose methods let the program run in between.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.instruments.cpu_budget import CpuBudget
from hotplug.instruments.profile.model import FORMAT, Profile

_PAUSING_LEVELS = 3
"""This many levels reach each thread of `stacks`, and each track of a profile."""
_MAX_PAUSING_ROWS, _ROWS_PER_PAUSE = 10_000, 1000
"""In a longer or deeper list, such as a track's timeline, only one row in many pauses."""


class _PausingDict(dict[Any, Any]):
    """A dict at which the JSON encoder rests, if it is over its budget."""

    budget: CpuBudget

    def items(self) -> Any:
        self.budget.pause()
        return super().items()


class _PausingList(list[Any]):
    """A list at which the JSON encoder rests, if it is over its budget."""

    budget: CpuBudget

    def __iter__(self) -> Iterator[Any]:
        self.budget.pause()
        return super().__iter__()


def to_wire(name: str, value: Any) -> Any:
    """Return an instrument's items or result, ready to be encoded as JSON on this thread."""
    if isinstance(value, Profile):
        return _with_pauses(value.to_json(), _PAUSING_LEVELS, CpuBudget())
    value = _with_pauses(value, _PAUSING_LEVELS, CpuBudget())
    try:
        json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise HotplugError(
            f"the instrument {name!r} gave a value that is not JSON ({error}); "
            "use dicts, lists, strings and numbers"
        ) from None
    return value


def from_wire(data: Any) -> Any:
    is_profile = isinstance(data, dict) and data.get("format") == FORMAT
    return Profile.from_json(data) if is_profile else data


def _with_pauses(value: Any, levels: int, budget: CpuBudget) -> Any:
    copy: _PausingDict | _PausingList
    keys: Any
    if type(value) is dict:
        copy, keys = _PausingDict(value), value
    elif type(value) in (list, tuple):
        step = 1 if levels > 0 and len(value) <= _MAX_PAUSING_ROWS else _ROWS_PER_PAUSE
        copy, keys = _PausingList(value), range(step - 1, len(value), step)
    else:
        return value
    copy.budget = budget
    budget.pause()
    if levels >= 0:
        for key in keys:
            copy[key] = _with_pauses(value[key], levels - 1, budget)
    return copy
