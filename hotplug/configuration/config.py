"""`config`: a plugin's `NAME.toml`, as part of the generation that reads it."""

from __future__ import annotations

import functools
import os
import re
import sys
from typing import Any, TypeVar, overload

from hotplug.base import log
from hotplug.base.errors import LoadError, Problem, UsageError
from hotplug.configuration import toml_file
from hotplug.configuration.mistakes import Mistake
from hotplug.configuration.secret import Secret
from hotplug.configuration.shown import as_shown
from hotplug.loading import resources
from hotplug.loading.caller import plugin_frames, registrant
from hotplug.loading.generation import Generation
from hotplug.sources import resource_names
from hotplug.sources.unit import SourceFile

T = TypeVar("T")


@overload
def config() -> dict[str, Any]: ...
@overload
def config(cls: type[T]) -> T: ...
def config(cls: type[Any] | None = None) -> Any:
    """Return `NAME.toml` from the plugins folder as a dataclass or pydantic model, or as a dict.

    Without the file, the defaults apply. When the file changes, the plugin is reloaded.
    """
    generation = registrant("config")
    known = resources.reads_of(generation).results
    name = _plugin_name(generation, sys._getframe(1).f_code.co_filename)
    if cls is None:
        resources.repeat_later(generation, (name,), functools.partial(_load, name, None))
        return _load(name, None, generation)
    if not isinstance(cls, type):
        raise UsageError("config needs a class: config(Limits), not config(Limits())")
    if (name, cls) not in known:
        again = functools.partial(_load_again, name, cls.__module__, cls.__qualname__)
        resources.repeat_later(generation, (name, cls.__qualname__), again)
        _load(name, cls, generation)
    return known[name, cls]


def _plugin_name(generation: Generation, direct_caller: str) -> str:
    """An installed package goes by its entry point, and by the caller's if it has several."""
    if not generation.unit.module:
        return generation.name
    units = list(generation.scope.units.values())
    entries = [unit for unit in units if unit.entry and unit.sha256 == generation.unit.sha256]
    files = [*(place.file for _, place in plugin_frames()), direct_caller]
    names = [unit.name for file in files for unit in entries if unit.path == file]
    return next(iter(names or sorted(unit.name for unit in entries)), generation.label)


def _load(name: str, cls: type[Any] | None, generation: Generation) -> Any:
    path, file = _find(generation, name)
    table = toml_file.parse(file) if file else {}
    try:
        result = table if cls is None else _convert(table, cls, generation, path)
    except Mistake as mistake:
        failure = toml_file.report(mistake, path, file)
    else:
        reads = resources.reads_of(generation)
        reads.shown[name] = reads.shown.get(name, {}) | as_shown(result)
        return result if cls is None else reads.results.setdefault((name, cls), result)
    raise failure  # Out here it has no context, which could quote the file.


def _load_again(name: str, module: str, class_name: str, generation: Generation) -> Any:
    """Check the file against the class that a function has used, if that has a name to go by."""
    owners = (each for each in generation.import_closure() if module in each.modules)
    found: Any = next((each.modules[module] for each in owners), sys.modules.get(module))
    for part in class_name.split("."):
        found = getattr(found, part, None)
    return _load(name, found if isinstance(found, type) else None, generation)


def _find(generation: Generation, name: str) -> tuple[str, SourceFile | None]:
    """Return the file's path, or where to put it. Any of the host's folders may have it."""
    folders = generation.scope.resources.folder_paths()
    paths = [os.path.join(folder, f"{name}.toml") for folder in folders]
    units = [resources.bind(generation, resource_names.of_file(path)) for path in paths]
    found = [unit.files[""] for unit in units if unit.files]
    if len(found) > 1:
        both = " and ".join(log.short_path(file.path) for file in found)
        message = f"{both} are both configuration for {name}; remove all but one"
        raise LoadError(Problem("config", message, found[-1].path))
    if found:
        return found[0].path, found[0]
    if folder := next(filter(os.path.isdir, paths), None):
        message = "this is a folder, as Docker makes when it mounts a file that does not exist"
        problem = Problem("config", f"{log.short_path(folder)}: {message}; replace it", folder)
        raise LoadError(problem, lambda: not os.path.isdir(folder))
    beside = (path for path in paths if os.path.dirname(path) == resources.root_of(generation))
    return next(beside, paths[0] if paths else f"{name}.toml"), None


def _convert(table: dict[str, Any], cls: type[Any], generation: Generation, path: str) -> Any:
    from hotplug.configuration.conversion import Converter

    return Converter(functools.partial(_secret, generation, path)).convert(table, cls)


def _secret(generation: Generation, config_path: str, kind: str, name: str) -> Secret:
    """Fetch the secret that a reference names. Raises `Mistake`, for the caller to add the key."""
    if kind == "env":
        if not (text := os.environ.get(name)):
            state = "is not set" if text is None else "is empty"
            # What does not look like a variable's name may be the secret itself.
            shown = name if re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) else "that `env` names"
            message = f"the environment variable {shown} {state}; set it for the program"
            raise Mistake(message, retry=lambda: bool(os.environ.get(name)))
        return Secret(text, {kind: name})
    path = os.path.abspath(os.path.join(os.path.dirname(config_path), os.path.expanduser(name)))
    return Secret(_secret_file(generation, os.sep + path.lstrip(os.sep)), {kind: name})


def _secret_file(generation: Generation, path: str) -> str:
    name, shown = resource_names.of_secret(path), log.short_path(path)
    if problem := resources.watch(generation, name).problem:
        raise Mistake(f"the secret's file {shown}: {problem.message}")
    data = generation.scope.resources.secret_text(name)
    if data is None:
        raise Mistake(f"the secret's file {shown} does not exist; create or mount it")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Mistake(f"the secret's file {shown} is not UTF-8 text; encode it as base64") from None
    if not (text := text.removesuffix("\n").removesuffix("\r")):
        raise Mistake(f"the secret's file {shown} is empty; put the secret in it")
    return text
