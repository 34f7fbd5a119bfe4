"""Starts the loader of a worker that could have no thread at the moment of its fork.

Without a thread there is no timer either. So the worker's own hook calls try again, by way of a
stand-in for the table that they look their code up in. It is removed as soon as it has succeeded.
"""

from __future__ import annotations

import time
from typing import Any

from hotplug.base import log
from hotplug.host.engine import Engine

_TRY_EVERY = 0.2


def retry_in_hook_calls(engine: Engine, error: RuntimeError) -> None:
    log.warning(
        f"this worker cannot start a thread ({error}), so it follows no saves or commands; "
        "its hook calls keep trying; check the limits on threads and memory"
    )
    _RetryingTable(engine)


class _RetryingTable:
    """Answers as the registry's table does, after trying to start the loader."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._runtime, self._due = engine, engine.runtime, 0.0
        self._table: Any = None
        engine.after_declaring.append(self._install)  # A declaration puts a new table in place.
        self._install()

    def __getitem__(self, index: int) -> Any:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _TRY_EVERY
            self._try_to_start()
        return self._table[index]

    def _install(self) -> None:
        registry = self._engine.registry
        with registry.lock:
            is_needed = self._engine.runtime is self._runtime  # A further fork has its own.
            if is_needed and registry.cell.cell_contents is not self:
                self._table, registry.cell.cell_contents = registry.cell.cell_contents, self

    def _try_to_start(self) -> None:
        try:
            self._runtime.start_loader()
        except RuntimeError:
            return
        engine, registry = self._engine, self._engine.registry
        with registry.lock:
            engine.after_declaring = [f for f in engine.after_declaring if f != self._install]
            if registry.cell.cell_contents is self:
                registry.cell.cell_contents = self._table
