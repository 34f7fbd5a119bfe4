"""Writes the values that a test passes to `configure` as TOML."""

from __future__ import annotations

import datetime
import decimal
import enum
import json
import os
import uuid
from collections.abc import Callable, Mapping

from hotplug.base.errors import UsageError
from hotplug.configuration.secret import Secret


def document(values: Mapping[str, object], refer_to: Callable[[Secret], object]) -> str:
    """Return a TOML file's text. `refer_to` gives the reference that stands for a secret."""

    def pair(key: object, value: object) -> str:
        return f"{_string(str(key))} = {text(key, value)}"

    def text(key: object, value: object) -> str:
        match value:
            case Secret():
                return text(key, refer_to(value))
            case enum.Enum():
                return text(key, value.value)
            case bool() | int() | float():
                return str(value).lower()
            case str() | os.PathLike() | decimal.Decimal() | uuid.UUID():
                return _string(str(value))
            case datetime.date() | datetime.time():
                return value.isoformat()
            case list() | tuple() | set() | frozenset():
                return f"[{', '.join(text(key, item) for item in value)}]"
            case Mapping():
                return f"{{{', '.join(pair(*each) for each in value.items())}}}"
        advice = "leave it out to get its default" if value is None else "pass plain data"
        raise UsageError(
            f"configure: {key} is a {type(value).__name__}, which TOML lacks; {advice}"
        )

    return "".join(f"{pair(*each)}\n" for each in values.items())


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
