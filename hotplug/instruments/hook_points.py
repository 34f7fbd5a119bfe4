"""hotplug's own hook points, which instruments answer. Their names begin with `hotplug_`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hotplug.hooks.model.spec import describe
from hotplug.host.engine import Engine, Service

if TYPE_CHECKING:
    from hotplug.instruments.interface import Instrument


def hotplug_instruments() -> Mapping[str, type[Instrument]] | None:
    """Offer instruments: a dict from each one's name to its subclass of `hotplug.Instrument`."""


class BuiltinHookPoints(Service):
    """The hook points as one host calls them. Every host declares them before its first load."""

    def __init__(self, engine: Engine) -> None:
        spec = describe(hotplug_instruments, None, False, False, None)
        self.instruments = engine.registry.declare(spec, None)
