"""Binds the imports that have not run yet, such as those inside functions, before the commit.

So a change to such a helper reloads its importers too, and a call that imports it later gets the
version that was on disk when its own generation loaded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import CodeType

from hotplug.hooks.model.provider import GenerationState
from hotplug.loading.compiler import imports_in
from hotplug.loading.generation import Generation
from hotplug.loading.imports import resolve


def bind_imports(generation: Generation, previous: Callable[[str], Generation | None]) -> None:
    """Link what may be imported later, and run now what the previous generation had run."""
    names = set(_targets(generation))
    _check_none_is_lost(generation, previous(generation.name), names)
    for name in sorted(names):
        unit = resolve.unit_of(generation, name)
        if unit is None:
            continue
        target = generation if unit == generation.name else generation.imports.get(unit)
        if target is None and unit not in generation.failed_imports:
            target = _provide(generation, unit)
        old = previous(unit)
        if target and target.state is GenerationState.LOADING and old and name in old.modules:
            _warm(target, name)


def bind_look_ups(generation: Generation, previous: Generation | None) -> None:
    """Before any code runs, link what the previous generation looked up by name.

    A second look-up is answered from `sys.modules`, where nobody would notice it.
    """
    if previous and any(b"import_module" in data for data in generation.sources.values()):
        for unit in (previous.by_name & generation.scope.units.keys()) - {generation.name}:
            generation.by_name.add(unit)
            generation.imports[unit] = generation.scope.provide(unit)
            generation.imports[unit].admit()


def _check_none_is_lost(generation: Generation, old: Generation | None, names: set[str]) -> None:
    """Deleting a helper that a function has been importing is a bad save like any other."""
    if old is None or old.unit.sha256 != generation.unit.sha256:
        return
    for unit, used in list(old.imports.items()):
        is_gone = unit not in generation.scope.units and unit not in generation.failed_imports
        if is_gone and used.modules and not names.isdisjoint((unit, used.root)):
            generation.scope.provide(unit)  # raises


def _provide(generation: Generation, unit: str) -> Generation | None:
    try:
        target = generation.scope.provide(unit)
    except ModuleNotFoundError:
        resolve.note_miss(generation, unit)
        return None
    if target.is_plugin and target.state is GenerationState.LOADING:
        try:
            target.module(target.root)
        except (Exception, SystemExit):  # its problem; here it is an import that will fail
            resolve.note_miss(generation, unit, target)
            return None
    generation.imports[unit] = target
    return target


def _warm(target: Generation, name: str) -> None:
    """A module that was in use must prove itself before it replaces the one that worked."""
    if target.has_module(name):
        try:
            target.module(name)
        except (Exception, SystemExit) as error:
            target.fail(error)


def _targets(generation: Generation) -> Iterator[str]:
    """Compiles every file of a unit in a folder, so a syntax error anywhere fails its load."""
    for suffix, file in generation.unit.files.items():
        module = generation.root + suffix
        has_run = module in generation.modules
        if generation.unit.module and not has_run:
            continue
        package = module if file.is_package else module.rpartition(".")[0]
        if b"import_module" in file.data:
            yield from _named_helpers(generation, generation.code(module))
        for statement in imports_in(generation.code(module), top_level=not has_run):
            try:
                name = resolve.absolute_name(generation, statement, package)
            except ImportError:
                continue
            top = name.partition(".")[0]
            if top != generation.scope.prefix and not resolve.exists_elsewhere(top, set()):
                generation.retry_on.setdefault(top, generation.scope.units.get(top))
            yield name
            yield from (f"{name}.{child}" for child in statement.names)


def _named_helpers(generation: Generation, code: CodeType) -> Iterator[str]:
    """Helpers named in strings. A look-up that `sys.modules` answers would leave no other trace."""
    prefix = f"{generation.scope.prefix}."
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named_helpers(generation, constant)
        elif isinstance(constant, str) and constant.startswith((".", prefix)):
            unit = constant.removeprefix(prefix).lstrip(".").partition(".")[0]
            if unit.startswith("_") and unit in generation.scope.units:
                generation.by_name.add(unit)
                yield prefix + unit
