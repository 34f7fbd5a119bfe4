"""`read_text` and `read_bytes`: files that are part of the generation that reads them."""

from __future__ import annotations

import errno
import functools
import os
import sys

from hotplug.base import log
from hotplug.base.errors import LoadError, Problem, UsageError
from hotplug.base.files import is_inside
from hotplug.hooks.model.provider import GenerationState
from hotplug.loading import resources
from hotplug.loading.caller import being_loaded, plugin_frames
from hotplug.loading.generation import Generation, executing
from hotplug.sources import resource_names


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return a file under the plugins folder. The path is relative to the calling module.

    A generation always gets the same bytes. When the file changes, the plugin is reloaded.
    """
    return _read("read_bytes", path)[0]


def read_text(path: str | os.PathLike[str], encoding: str = "utf-8-sig") -> str:
    """Do as `read_bytes` does, and return text without a BOM, whose lines end in a newline."""
    data, shown = _read("read_text", path)
    return decode(data, shown, encoding)


def decode(data: bytes, path: str, encoding: str = "utf-8-sig") -> str:
    """Raises `LoadError`, with a message that quotes none of the file."""
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line, name = error.object.count(b"\n", 0, error.start) + 1, error.encoding.upper()
    else:
        return text.replace("\r\n", "\n").replace("\r", "\n")
    message = f"{log.short_path(path)}:{line}: this is not {name} text; save the file as {name}"
    raise LoadError(Problem("config", message, path, line))


def _read(caller: str, path: str | os.PathLike[str]) -> tuple[bytes, str]:
    given = os.fspath(path)
    if found := next(plugin_frames(), None):
        generation, module = found[0], found[1].file
    else:
        generation, module = being_loaded(caller)[0], sys._getframe(2).f_code.co_filename
    if module not in generation.sources and not generation.unit.fixed:
        module = generation.unit.path  # The call is in code that `exec` runs.
    full = os.path.normpath(os.path.join(os.path.dirname(module), given))
    if (data := _bind(full, module, generation)) is None:
        raise _absent(generation, full)
    return data, full


def _bind(path: str, module: str, generation: Generation) -> bytes | None:
    """Return a generation's version of a file, or `None` if it has none."""
    name = resource_names.of_file(path)
    if name not in generation.imports:
        _check_inside(generation, path, module)
        is_late = generation.state is not GenerationState.LOADING
        if is_late and name not in generation.scope.units and not os.path.isfile(path):
            return None  # Callers may ask for any number of names, so these are not watched.
    file = resources.bind(generation, name).files.get("")
    if file and generation.state is not GenerationState.LOADING:
        resources.repeat_later(generation, name, functools.partial(_bind, path, module))
    return file.data if file else None


def _check_inside(generation: Generation, path: str, module: str) -> None:
    """A symlink may lead out of the folder only to where the calling module itself really is."""
    root = resources.root_of(generation)
    if is_inside(path, root) and "\0" not in path:
        sources = (module, generation.unit.path)
        homes = [os.path.realpath(root), *(os.path.dirname(os.path.realpath(s)) for s in sources)]
        if any(is_inside(os.path.realpath(path), home) for home in homes):
            return
        if generation.state is GenerationState.LOADING:
            resources.watch(generation, resource_names.of_file(path))
    place = "its package" if generation.unit.module else "the plugins folder"
    raise UsageError(
        f"{log.short_path(path)} leaves {place}, so a plugin cannot read it through hotplug; "
        f"move the file under {log.short_path(root)}, or open it with `open`"
    )


def _absent(generation: Generation, path: str) -> OSError:
    loading = executing.generation
    if loading and loading is not generation and loading.scope.prefix == generation.scope.prefix:
        resources.watch(loading, resource_names.of_file(path))  # It has called a live helper.
    code = errno.EISDIR if os.path.isdir(path) else errno.ENOENT
    return OSError(code, os.strerror(code), log.short_path(path))
