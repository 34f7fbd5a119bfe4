"""Gives each `import` in a generation's code the versions that belong to that generation."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from hotplug.hooks.model.provider import GenerationState
from hotplug.loading import caches, copies
from hotplug.loading.compiler import Import
from hotplug.loading.generation import Generation
from hotplug.loading.imports import sys_path
from hotplug.sources.unit import package_unit

OrdinaryImport = Callable[[Sequence[str] | None], ModuleType]
"""Python's own import of the same statement, for the given `from` names."""


def run_import(
    importer: Generation, statement: Import, package: str | None, ordinary: OrdinaryImport
) -> ModuleType:
    """Return what `__import__` must return for a statement in a generation's code."""
    name = absolute_name(importer, statement, package)
    if unit_of(importer, name) is not None:
        module = import_module(importer, name)
        if statement.names:
            _import_children(importer, module, name, statement.names)
        elif tail := statement.name.partition(".")[2]:
            module = import_module(importer, name.removesuffix(f".{tail}"))
        if _may_cache(importer, [name]):
            importer.import_cache[*statement, package] = module
        return module
    ours = [child for child in statement.names if unit_of(importer, f"{name}.{child}") is not None]
    if name != importer.scope.prefix:
        others = tuple(child for child in statement.names if child not in ours)
        is_late = name not in sys.modules and importer.state is GenerationState.LIVE
        with _noting_absence(importer, name):
            module = ordinary(others or (("__name__",) if ours else None))
        caches.adapt_disk_caches()
        if is_late and not importer.warnings:
            copies.note_strays(importer)
        if not ours:
            return module
    children = {child: import_module(importer, f"{name}.{child}") for child in ours}
    view = _view(importer, name)
    if name == importer.scope.prefix and _may_cache(importer, [f"{name}.{c}" for c in ours]):
        vars(view).update(children)
        importer.import_cache[*statement, package] = view
    return view


def _may_cache(importer: Generation, modules: list[str]) -> bool:
    """Whether an import of these modules that has just worked will always give the same."""
    owners = [importer.imports.get(unit_of(importer, name) or "", importer) for name in modules]
    is_called = importer.state in (GenerationState.LIVE, GenerationState.CANDIDATE)
    return is_called and all(each.has_final_modules for each in (importer, *owners))


def absolute_name(importer: Generation, statement: Import, package: str | None) -> str:
    if statement.level:
        return importlib.util.resolve_name("." * statement.level + statement.name, package)
    if _is_plain_name(importer, statement.name.partition(".")[0]):
        return f"{importer.scope.prefix}.{statement.name}"
    return sys_path.full_name(importer, statement.name)


def unit_of(importer: Generation, module: str) -> str | None:
    """Return the unit that holds a module, or `None` if the host does not load that module."""
    name, *rest = module.split(".")
    if name == importer.scope.prefix:
        return rest[0] if rest and rest[0] != "*" and not rest[0].startswith("__") else None
    while not _knows(importer, package_unit(name)):
        if not rest:
            return None
        name += f".{rest.pop(0)}"
    return package_unit(name)


def import_module(importer: Generation, name: str) -> ModuleType:
    """Import by absolute name. A package above the units comes as this generation's view of it."""
    unit = unit_of(importer, name)
    if unit is None:
        return _view(importer, name)
    return (importer if unit == importer.name else _link(importer, unit)).module(name)


def note_failed_import(importer: Generation, unit: str, failed: Generation | None = None) -> None:
    """Remember an import that failed, so that a change to what it needed reloads the importer."""
    importer.failed_imports.add(unit)
    importer.retry_on[unit] = importer.scope.units.get(unit)
    for other in failed.import_closure() if failed else ():
        importer.retry_on |= {**other.retry_on, other.name: other.unit}
    importer.retry_on.pop(importer.name, None)
    importer.scope.note_import(importer)


def _link(importer: Generation, unit: str) -> Generation:
    target = importer.imports.get(unit)
    try:
        target = target or importer.scope.provide(unit)
        if importer.unit.entry and target.label == target.unit.module:
            target.label, target.number = importer.label, importer.number
        parent = target.root.rpartition(".")[0]
        if parent and target.unit.module and parent not in sys.modules:
            importlib.import_module(parent)
        target.module(target.root)
    except BaseException:
        if unit not in importer.imports:
            note_failed_import(importer, unit, target)
        raise
    importer.imports[unit] = target
    importer.scope.note_import(importer)
    return target


def _import_children(
    importer: Generation, module: ModuleType, name: str, children: Sequence[str]
) -> None:
    unit = unit_of(importer, name)
    owner = importer.imports.get(unit or "", importer)
    for child in children:
        if child == "*":
            public = [each for each in getattr(module, "__all__", ()) if each != "*"]
            _import_children(importer, module, name, public)
        elif owner.unit.fixed and hasattr(module, "__path__") and not hasattr(module, child):
            __import__(name, fromlist=[child])
        elif owner.has_module(full := f"{name}.{child}") and (
            owner.is_running(full) or not hasattr(module, child)
        ):
            # In a cycle Python would turn to `sys.modules`, which may have another generation.
            vars(module).setdefault(child, owner.module(full))


def _view(importer: Generation, name: str) -> ModuleType:
    """Return a stand-in for a package above the units, which holds the importer's versions.

    Such a package is the host's own or a namespace package.
    """
    if name not in importer.views:
        # The host's own package is gone from `sys.modules` once the host has stopped.
        is_prefix = name == importer.scope.prefix
        real = (
            sys.modules.get(name, ModuleType(name)) if is_prefix else importlib.import_module(name)
        )

        def attribute(child: str) -> Any:
            full = f"{name}.{child}"
            known = unit_of(importer, full)
            below = package_unit(f"{full}.")
            if known == importer.name or known in importer.imports:
                return import_module(importer, full)
            if any(unit.startswith(below) for unit in (importer.name, *importer.imports)):
                return _view(importer, full)
            return getattr(real, child)

        view = ModuleType(name)
        vars(view).update(__getattr__=attribute, __spec__=real.__spec__, __package__=name)
        importer.views[name] = view
    return importer.views[name]


def _knows(importer: Generation, unit: str) -> bool:
    return unit in importer.scope.units or unit in importer.imports or unit == importer.name


def _is_plain_name(importer: Generation, top: str) -> bool:
    """Whether `import top` means a unit in a folder. Everything else on `sys.path` comes first."""
    if top not in importer.plain_names:
        if not _knows(importer, top):
            return False
        unit = importer.scope.units.get(top)
        paths = {file.path for file in unit.files.values()} if unit else set()
        in_folder = not (unit and unit.entry) and not _knows(importer, package_unit(top))
        importer.plain_names[top] = in_folder and not exists_elsewhere(top, paths)
    return importer.plain_names[top]


def exists_elsewhere(top: str, own_paths: set[str]) -> bool:
    """Whether Python itself would find a module of this name, in a file not among `own_paths`."""
    if top in sys.modules:
        return True
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return False
    # A mere folder of that name on `sys.path` is not a package that anyone installed.
    if spec is None or spec.origin is None:
        return False
    return not own_paths or os.path.realpath(spec.origin) not in map(os.path.realpath, own_paths)


@contextlib.contextmanager
def _noting_absence(importer: Generation, name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name == name.partition(".")[0]:
            note_failed_import(importer, error.name or "")
        raise
