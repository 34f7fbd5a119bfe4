"""How `status NAME` shows a plugin's configuration: much as TOML would spell it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any


def config_text(config: dict[str, Any]) -> str:
    return "\n  ".join(["config:", *_lines(config, "")]) if config else "config: empty"


def _lines(table: dict[str, Any], prefix: str) -> Iterator[str]:
    """A nested table gets a line for each value. A secret's reference stays on one line."""
    for name, value in table.items():
        if isinstance(value, dict) and value.keys() - {"env", "file"}:
            yield from _lines(value, f"{prefix}{_key(name)}.")
        else:
            yield f"{prefix}{_key(name)} = {_inline(value)}"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name) else _inline(name)


def _inline(value: object) -> str:
    if isinstance(value, dict) and value:
        return f"{{ {', '.join(f'{_key(name)} = {_inline(it)}' for name, it in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return "(not set)" if value is None else json.dumps(value, ensure_ascii=False)
