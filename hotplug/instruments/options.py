"""Checks of the options that instruments take."""

from __future__ import annotations

from hotplug.base.errors import UsageError


def check_number(option: str, value: object, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise UsageError(f"{option} must be a number from {least:g} to {most:,}, not {value!r}")


def check_flags(**flags: object) -> None:
    for option, value in flags.items():
        if not isinstance(value, bool):
            raise UsageError(f"{option} must be true or false, not {value!r}")
