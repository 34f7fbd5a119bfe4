"""Worker set-up hooks for Ray, which give each of its worker processes a host. Imports no Ray."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from hotplug.api import default
from hotplug.api.host import PathLike, given_settings
from hotplug.base import log
from hotplug.host.state import settings
from hotplug.workers import supervisor

__all__ = ["setup", "setup_hook"]


def setup_hook(*folders: PathLike, **named: Any) -> Callable[[], None]:
    """A value for `worker_process_setup_hook`. Settings are checked and made absolute here."""
    chosen = settings.resolve(given_settings(folders, named))._asdict()

    def start_hotplug() -> None:
        _start(chosen)

    return start_hotplug


def setup() -> None:
    """The hook by name, "hotplug.ray.setup". It takes its settings from `HOTPLUG_*` variables."""
    _start(settings.resolve({})._asdict())


def _start(chosen: dict[str, Any]) -> None:
    log.to_stderr()
    supervisor.declared = int(os.environ.get("RAY_RAYLET_PID") or os.getppid())
    default.start(**chosen | {"name": chosen["name"] or "ray"})
