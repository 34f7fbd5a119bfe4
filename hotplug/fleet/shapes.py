"""Checks that what another machine sends has the fields that the commands rely on.

A shape is a type or a union, a list with the shape of every item, or a dict of required fields.
In a dict, the key `str` gives the shape of every value, and a key that ends in "?" may be null.
"""

from __future__ import annotations

from typing import Any

_NUMBER = int | float
_PROBLEM = {"reason": str, "message": str, "file?": str, "line?": int}
_PLUGIN = {"name": str, "state": str, "generation": int, "sha256": str, "problem?": _PROBLEM}
_PLUGINS = {
    "plugins": [_PLUGIN | {"rolled_back": bool, "hooks": [str], "errors": int, "trial?": dict}],
    "problems": [_PROBLEM],
}
_OUTCOME = _PLUGINS | {"ok": bool}
_HEALTH = {
    "problems": [{"kind": str, "plugin?": str, "message": str}],
    "plugins": {str: [str]},
    "is_loading": bool,
}
_CHANGES = ("reload", "rollback", "rollback-to", "disable", "enable", "promote", "reject")

LISTING = {
    "processes": [
        {"pid": int, "name": str, "program": str, "cwd": str, "started": _NUMBER, "socket": str}
    ]
}
RESULTS: dict[str, object] = {
    **dict.fromkeys((*_CHANGES, "await-verdicts", "release", "take-back"), _OUTCOME),
    "status": _PLUGINS
    | {"name": str, "python": str, "cpus": int, "gpus": int, "watcher": str, "instruments": [str]},
    "health": _HEALTH,
    "metrics": _HEALTH | {"shared": [list], "own": [list], "held": [str]},
    "history": [
        {"sha256": str, "plugin_sha256": str, "time?": _NUMBER, "serving": bool, "units": dict}
    ],
    "trials": {"is_on_trial": bool, "is_rejected": bool, "why_not": str, "differences": [dict]},
    "serving": {"watches": bool, "sources": {str: str}, "on_trial": [str], "taken_back": [str]},
    "instrument": {"result?": object, "ending": str, "dropped": int},
}
"""The shape of each operation's result."""


def fits(value: object, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(item, shape[0]) for item in value)
    if not isinstance(shape, dict):
        return isinstance(value, shape)
    if not isinstance(value, dict):
        return False
    if str in shape:
        return all(fits(item, shape[str]) for item in value.values())
    return all(_has(value, field, inner) for field, inner in shape.items())


def _has(value: dict[str, object], field: str, shape: object) -> bool:
    found = value.get(field.removesuffix("?"))
    return (found is None and field.endswith("?")) or fits(found, shape)
