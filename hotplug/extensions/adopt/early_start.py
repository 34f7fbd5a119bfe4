"""Starts the host before the program's first hook call, if that comes while it is imported.

`serve` imports its target first, so that the program can set the process up before any plugin
runs. But some programs, such as llm, collect their commands from plugins during that import.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import pluggy

from hotplug.concurrency import threads
from hotplug.extensions.adopt import pluggy_private
from hotplug.patching import layers

_CALLS = ("__call__", "call_extra", "call_historic")


@contextlib.contextmanager
def before_first_call(project: str, start: Callable[[], None]) -> Iterator[None]:
    """Within the block, run `start` once, just before this thread calls a hook of the project."""
    added: list[layers.Layer] = []
    thread = threads.task_id()

    def remove_layers() -> None:
        while added:
            added.pop().remove()

    def intercept(name: str, call: Any, caller: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (
            added and threads.task_id() == thread and pluggy_private.project_of(caller) == project
        ):
            return call(caller, *args, **kwargs)
        remove_layers()
        start()
        return getattr(caller, name)(*args, **kwargs)  # The hook has been taken over by now.

    for name in _CALLS:
        wrap = functools.partial(functools.partial, intercept, name)
        added.append(layers.add_layer(getattr(pluggy.HookCaller, name), wrap))
    try:
        yield
    finally:
        remove_layers()
