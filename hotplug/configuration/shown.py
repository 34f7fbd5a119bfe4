"""A plugin's configuration as plain JSON values, for `status`."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import math
from collections.abc import Mapping
from typing import Any

from hotplug.base.redaction import redact
from hotplug.configuration import records
from hotplug.configuration.secret import Secret

_MAX_ITEMS = 100
_MAX_CHARACTERS = 500
_MAX_DEPTH = 12


def as_shown(result: object) -> dict[str, Any]:
    """Return the values that apply, defaults included, with its reference in place of a secret."""
    shown = _value(result, _MAX_DEPTH)
    return shown if isinstance(shown, dict) else {}


def _value(value: Any, levels: int) -> Any:
    if isinstance(value, Secret):
        return value.reference or repr(value)
    if isinstance(value, enum.Enum):
        return _value(value.value, levels)
    if value is None or isinstance(value, int) or (type(value) is float and math.isfinite(value)):
        return value if redact(str(value)) == str(value) else redact(str(value))
    if levels == 0:
        return "..."
    if (table := _as_table(value)) is not None:
        items = list(table.items())
        shown = {redact(str(name)): _value(item, levels - 1) for name, item in items[:_MAX_ITEMS]}
        return shown | {"...": _more(items)} if items[_MAX_ITEMS:] else shown
    if isinstance(value, list | tuple | set | frozenset):
        values = sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
        rest = [_more(values)] if values[_MAX_ITEMS:] else []
        return [_value(item, levels - 1) for item in values[:_MAX_ITEMS]] + rest
    text = redact(value.isoformat() if isinstance(value, datetime.date) else str(value))
    return f"{text[:_MAX_CHARACTERS]}..." if text[_MAX_CHARACTERS:] else text


def _more(items: list[Any]) -> str:
    return f"and {len(items) - _MAX_ITEMS:,} more"


def _as_table(value: Any) -> Mapping[Any, Any] | None:
    """A field that its class leaves out of its `repr` is left out here too."""
    if isinstance(value, Mapping):
        return value
    if records.is_root_model(type(value)):
        return _as_table(value.root)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init and field.repr]
    elif records.is_pydantic(type(value)):
        names = [name for name, field in type(value).model_fields.items() if field.repr]
        names += value.model_extra or ()
    else:
        return value._asdict() if records.is_record(type(value)) else None
    return {name: getattr(value, name) for name in names}
