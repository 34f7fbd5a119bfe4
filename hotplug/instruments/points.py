"""hotplug's own hook points, which instruments answer. Their names begin with `hotplug_`."""

from __future__ import annotations

from hotplug.host.engine import Engine


def declare(engine: Engine) -> None:
    """Called by every host just before its first load."""
