"""Finds marked code that nothing will call, so that none of a plugin is idle in silence."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Sequence, Set
from types import FunctionType, MethodType, ModuleType
from typing import Any

from hotplug.base.origin import MARK
from hotplug.hooks.model.impls import own_attributes
from hotplug.hooks.model.provider import Impl

Finding = tuple[str, str]
"""A finding is the name of some marked code, and why nothing calls it."""
_SET_BY_IMPORT = frozenset({"__builtins__", "__loader__", "__spec__", MARK})


class UnreachableSearch:
    """A search through the modules of one plugin, given the implementations that were found."""

    def __init__(self, impls: Iterable[Impl], modules: Sequence[ModuleType]) -> None:
        functions = [impl.function for impl in impls]
        self._reached = {id(_unbound(function)) for function in functions}
        self._objects = [each.__self__ for each in functions if type(each) is MethodType]
        self._modules = modules
        self._module_names = {module.__name__ for module in modules}

    def methods(self, projects: Set[str]) -> Iterator[Finding]:
        """Yield the methods that are marked for these pluggy projects."""
        for kind in self._classes():
            for key, method in list(_of_class(kind, "__dict__").items()):
                marks = self._idle_marks(method) & projects
                if marks and not self._is_overridden(kind, key):
                    name = _of_class(kind, "__name__")
                    why = f"is a method, so nothing calls it; {_advice(name, key, marks)}"
                    yield f"{name}.{key}", why

    def functions(self, plugin: ModuleType) -> Iterator[Finding]:
        """Yield the marked functions of a package's modules that the plugin has no name for."""
        for module in self._modules:
            for name, function in _defined_in(module):
                if module is not plugin and "hotplug" in self._idle_marks(function):
                    inner = module.__name__.removeprefix(plugin.__name__)
                    why = "is not a name of the plugin, so nothing calls it"
                    advice = f"add `from {inner} import {name}` to its __init__.py"
                    yield f"{inner.lstrip('.')}.{name}", f"{why}; {advice}"

    def of_other_projects(self, plugin: ModuleType, adopted: Set[str]) -> Iterator[Finding]:
        """Yield the functions that are marked for a pluggy project which is not adopted."""
        for name, function in _defined_in(plugin):
            for project in self._idle_marks(function) - adopted - {"hotplug"}:
                why = f"is marked for the pluggy project {project!r}, which is not adopted"
                yield name, f"{why}, so nothing calls it; start with --adopt {project}"

    def _idle_marks(self, value: object) -> set[str]:
        return set() if id(_unbound(value)) in self._reached else _projects_of(value)

    def _is_overridden(self, kind: type, key: str) -> bool:
        """Whether a subclass's own method answers in this one's place."""
        heirs = (each for each in self._objects if type.__subclasscheck__(kind, type(each)))
        found = (inspect.getattr_static(each, key, None) for each in heirs)
        return any(id(_unbound(method)) in self._reached for method in found)

    def _classes(self) -> list[type]:
        """Return the classes that the plugin defines, and those of the objects at its top level."""
        found: dict[int, type] = {}
        members = (each for module in self._modules for each in list(vars(module).items()))
        values = [value for name, value in members if name not in _SET_BY_IMPORT]
        for value in values:
            is_class = issubclass(type(value), type)
            kind = value if is_class else type(value)
            if id(kind) in found or (is_class and _module_of(kind) not in self._module_names):
                continue
            found |= {id(base): base for base in _of_class(kind, "__mro__")}
            if is_class:
                inner = _of_class(kind, "__dict__").values()
                values += (each for each in inner if issubclass(type(each), type))
        return [kind for kind in found.values() if _module_of(kind) != "builtins"]


def _of_class(kind: type, name: str) -> Any:
    """Read what `type` itself keeps for a class, so that no code of a metaclass runs."""
    return vars(type)[name].__get__(kind)


def _module_of(kind: type) -> str | None:
    try:
        module = _of_class(kind, "__module__")
    except AttributeError:
        return None
    return module if type(module) is str else None


def has_marked_members(plugin: object) -> bool:
    """Whether an object has a method that is marked for any pluggy project."""
    return any(_projects_of(inspect.getattr_static(plugin, name, None)) for name in dir(plugin))


def _advice(kind: str, key: str, projects: Set[str]) -> str:
    if "hotplug" in projects:
        return f"add `hotplug.register({kind}())` at the plugin's top level"
    return f"make it a function, or add `{key} = {kind}().{key}` to the plugin"


def _defined_in(module: ModuleType) -> Iterator[tuple[str, object]]:
    for name, value in list(vars(module).items()):
        is_function = type(value) is FunctionType
        home = value.__module__ if is_function else own_attributes(value).get("__module__")
        if home == module.__name__:
            yield name, value


def _unbound(value: object) -> object:
    is_method = type(value) in (MethodType, staticmethod, classmethod)
    return value.__func__ if is_method else value  # type: ignore[attr-defined]


def _projects_of(value: object) -> set[str]:
    """Return the pluggy projects that a function or method is marked for."""
    return {
        mark.removesuffix("_impl")
        for mark, options in list(own_attributes(_unbound(value)).items())
        if type(options) is dict and "tryfirst" in options and mark.endswith("_impl")
    }
