"""Finds marked functions that nothing will call, so that a plugin is never idle in silence."""

from __future__ import annotations

from collections.abc import Iterator, Set
from types import FunctionType, ModuleType


def find_unreachable(plugin: object, projects: Set[str]) -> Iterator[tuple[str, str]]:
    """Yield the name of each such function, and why. Extensions read the marks of `projects`."""
    names = vars(plugin) if type(plugin) is ModuleType else {}
    for name, value in list(names.items()):
        is_class = issubclass(type(value), type)
        if not (is_class or type(value) is FunctionType) or value.__module__ != names["__name__"]:
            continue
        if is_class:
            yield from _marked_methods(name, value, projects)
        for project in _projects_of(value) - projects - {"hotplug"}:
            why = f"is marked for the pluggy project {project!r}, which is not adopted"
            yield name, f"{name} {why}, so nothing calls it; start with --adopt {project}"


def _marked_methods(name: str, kind: type, projects: Set[str]) -> Iterator[tuple[str, str]]:
    for key, method in vars(kind).items():
        if _projects_of(method) & projects:
            advice = f"make it a function, or add `{key} = {name}().{key}` to the plugin"
            yield f"{name}.{key}", f"{name}.{key} is a method, so nothing calls it; {advice}"


def _projects_of(value: object) -> set[str]:
    """Return the pluggy projects that a function is marked for."""
    marks = vars(value).items() if type(value) is FunctionType else ()
    return {
        mark.removesuffix("_impl")
        for mark, options in marks
        if mark.endswith("_impl") and isinstance(options, dict) and "tryfirst" in options
    }
