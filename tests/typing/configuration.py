"""Checked by mypy and pyright, never run. Each must reject just the lines marked `caught`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, assert_type

import pydantic

import hotplug


@dataclass(frozen=True)
class Limits:
    api_key: hotplug.Secret
    max_amount: int = 500


class Model(pydantic.BaseModel):
    api_key: hotplug.Secret


def connect(key: str) -> None: ...


limits = hotplug.config(Limits)
assert_type(limits, Limits)
assert_type(hotplug.config(Model).api_key.reveal(), str)
assert_type(hotplug.config(), dict[str, Any])
assert_type(hotplug.read_text(Path("countries.csv")), str)
assert_type(hotplug.read_bytes("model.bin"), bytes)
connect(limits.api_key.reveal())

connect(limits.api_key)  # caught
connect(limits.max_amount)  # caught
connect(hotplug.read_bytes("key"))  # caught
print(limits.max_amuont)  # caught
limits.max_amount = 1  # caught
hotplug.config(limits)  # caught
hotplug.config("fraud.toml")  # caught
