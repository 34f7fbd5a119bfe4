"""Finds the generation on whose behalf a function such as `keep` or `config` is called."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

from hotplug.base.errors import UsageError
from hotplug.base.origin import origin_of
from hotplug.base.reports import Place
from hotplug.hooks.dispatch import callers
from hotplug.loading.generation import Generation, executing


def plugin_frames() -> Iterator[tuple[Generation, Place]]:
    """Yield the generations on this thread's stack, innermost first, up to a hook call."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != callers.FILENAME:
        origin, code = origin_of(frame.f_globals), frame.f_code
        if isinstance(origin, Generation):
            yield origin, Place(code.co_filename, frame.f_lineno, code.co_name, origin)
        elif code.co_name == "<module>" and executing.generation:
            return  # This is an ordinary module that a plugin is importing.
        frame = frame.f_back


def registrant(caller: str) -> Generation:
    """Return a callback's owner: the module being loaded, or the plugin that called a helper."""
    stack = list(plugin_frames())
    loading = (generation for generation, place in stack if place.function == "<module>")
    plugins = (generation for generation, _ in stack if generation.is_plugin)
    return next(loading, None) or next(plugins, None) or (stack or [being_loaded(caller)])[0][0]


def being_loaded(caller: str) -> tuple[Generation, Place]:
    """Return the generation that this thread is loading, for a caller whose frames name none.

    That happens in a package that Python's own importer loads, whose modules have no `MARK`.
    """
    generation = executing.generation
    if generation is None:
        raise UsageError(
            f"{caller} works only in a plugin that a host has loaded; "
            "in a test, load the file with the hotplug_app fixture"
        )
    return generation, Place(generation.unit.path, 1, origin=generation)
