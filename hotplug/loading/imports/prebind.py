"""Binds the imports that have not run yet, such as those inside functions, before the commit.

This has two effects. A change to a helper that only a function imports reloads the importer too.
And a call that imports it later gets the version that was on disk when its own generation loaded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import CodeType

from hotplug.hooks.model.provider import GenerationState
from hotplug.loading.compiler import imports_in
from hotplug.loading.generation import Generation, executing
from hotplug.loading.imports import resolve


def bind_imports(generation: Generation, previous: Callable[[str], Generation | None]) -> None:
    """Link what may be imported later, and run now what the previous generation had run."""
    if generation.unit.is_resource:
        return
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
            _run_early(target, name)


def bind_look_ups(generation: Generation, previous: Generation | None) -> None:
    """Before any code runs, link what the previous generation looked up by name.

    Python answers a repeated look-up from `sys.modules`, so hotplug would not see it happen.
    """
    if previous is None:
        return
    _hide_deleted(generation, previous)
    if generation.mentions("import_module"):
        for unit in (previous.looked_up & generation.scope.units.keys()) - {generation.name}:
            generation.looked_up.add(unit)
            generation.imports[unit] = generation.scope.provide(unit)
            generation.imports[unit].admit()


def _hide_deleted(generation: Generation, previous: Generation) -> None:
    """Make a look-up fail as it would after a fresh start, if the module's source is gone."""
    deleted = [name for name in list(previous.modules) if not generation.has_module(name)]
    for unit in previous.looked_up.copy():
        if unit not in generation.scope.units and (helper := previous.imports.get(unit)):
            deleted += helper.modules
    generation.hide(
        deleted, lambda name: resolve.import_module(executing.generation or generation, name)
    )


def _check_none_is_lost(generation: Generation, old: Generation | None, names: set[str]) -> None:
    """Fail the load if a helper that one of its functions has been importing has been deleted."""
    if old is None or old.unit.sha256 != generation.unit.sha256:
        return
    for unit, used in list(old.imports.items()):
        is_gone = unit not in generation.scope.units and unit not in generation.failed_imports
        if is_gone and used.modules and not names.isdisjoint((unit, used.root)):
            generation.scope.provide(unit)  # This raises `ModuleNotFoundError`.


def _provide(generation: Generation, unit: str) -> Generation | None:
    try:
        target = generation.scope.provide(unit)
    except ModuleNotFoundError:
        resolve.note_failed_import(generation, unit)
        return None
    if target.is_plugin and target.state is GenerationState.LOADING:
        try:
            target.module(target.root)
        except (Exception, SystemExit):
            # The error is reported for the target. For the importer, it is a failed import.
            resolve.note_failed_import(generation, unit, target)
            return None
    generation.imports[unit] = target
    return target


def _run_early(target: Generation, name: str) -> None:
    """Run a module that was in use, so that a broken version never replaces the working one."""
    if target.has_module(name):
        try:
            target.module(name)
        except (Exception, SystemExit) as error:
            target.fail(error)


def _targets(generation: Generation) -> Iterator[str]:
    """Yield the names of the modules that a generation's code may still import.

    This compiles every file of a unit in a folder, so a syntax error anywhere fails its load.
    """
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
    """Yield the helpers that string constants name, as in `import_module("._util", __package__)`.

    If `sys.modules` answers such a look-up, the string is the only trace of it.
    """
    prefix = f"{generation.scope.prefix}."
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named_helpers(generation, constant)
        elif isinstance(constant, str) and constant.startswith((".", prefix)):
            unit = constant.removeprefix(prefix).lstrip(".").partition(".")[0]
            if unit.startswith("_"):
                generation.looked_up.add(unit)
                yield prefix + unit
