"""Runs a plugin's top-level code, and finds what it answers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from hotplug.base import log
from hotplug.base.reports import Place
from hotplug.hooks.extension import IsBorrowed
from hotplug.hooks.model.impls import find_impls
from hotplug.hooks.model.provider import IdleFunction, owner_of
from hotplug.hooks.model.unreachable import UnreachableSearch
from hotplug.loading import top_level
from hotplug.loading.generation import Generation
from hotplug.loading.imports import resolve


def run_plugin(generation: Generation) -> object:
    """Run a plugin's top-level code, and return the object that has its implementations."""
    if not generation.unit.entry:
        return generation.module(generation.root)
    generation.admit()
    module, _, attributes = generation.unit.entry.partition(":")
    found = resolve.import_module(generation, module)
    return functools.reduce(getattr, filter(None, attributes.split(".")), found)


def collect_answers(generation: Generation, plugin: object) -> None:
    """Give a generation its implementations, and let each extension find its own part."""
    is_borrowed = borrowing_test(generation)
    generation.registered = tuple(item.value for item in top_level.take(generation, "register"))
    generation.impls = find_impls(generation, plugin, is_borrowed)
    extensions = generation.registry.collecting_extensions()
    for extension in extensions:
        extension.collect(generation, plugin, is_borrowed)
    adopted = {extension.project for extension in extensions if extension.project}
    generation.unreachable = _find_unreachable(generation, plugin, adopted)
    for name, why in generation.unreachable.items():
        log.warning(f"{generation.label}: {name} {why}", in_status=True)
    if generation.required and type(plugin) is ModuleType:
        generation.idle_functions = _find_idle_functions(generation, plugin)


def _find_idle_functions(generation: Generation, plugin: ModuleType) -> dict[str, IdleFunction]:
    """List a guard's functions that lack the mark, and its marked code that nothing calls."""
    found = {}
    for name, value in list(vars(plugin).items()):
        is_own = type(value) is FunctionType and value.__globals__ is vars(plugin)
        if is_own and "hotplug_impl" not in vars(value):
            place = Place(value.__code__.co_filename, value.__code__.co_firstlineno, "", generation)
            found[name] = IdleFunction(place, f"{name} is not marked; add @hookimpl, or rename it")
    for name, why in generation.unreachable.items():
        place = Place(vars(plugin).get("__file__") or generation.unit.path, 1, "", generation)
        found[name.rpartition(".")[2]] = IdleFunction(place, f"{name} {why}")
    return found


def _find_unreachable(generation: Generation, plugin: object, adopted: set[str]) -> dict[str, str]:
    """Find marked code that nothing calls.

    A plugin of another pluggy project often registers its classes there by itself, and an installed
    package may serve several projects. Such marks count only if the plugin answers nothing at all.
    """
    if type(plugin) is not ModuleType:
        return {}
    answers = [
        *generation.impls.values(),
        *generation.registry.extension_impls(generation).values(),
    ]
    is_installed = bool(generation.unit.entry)
    is_idle = not (generation.impls or generation.extensions)
    modules = [plugin] if is_installed else top_level.modules_of(generation)
    search = UnreachableSearch((impl for impls in answers for impl in impls), modules)
    found = [*search.methods({"hotplug", *adopted} if is_idle else {"hotplug"})]
    found += search.functions(plugin)
    if is_idle or not is_installed:
        found += search.of_other_projects(plugin, adopted)
    return dict(sorted(found))


def borrowing_test(generation: Generation) -> IsBorrowed:
    return functools.partial(_is_borrowed, generation)


def _is_borrowed(generation: Generation, function: Callable[..., Any]) -> bool:
    """Whether an implementation was imported from another plugin, which answers with it itself."""
    owner = owner_of(function)
    if not isinstance(owner, Generation) or owner is generation:
        return False
    if owner.unit.module:
        return not generation.unit.entry or _is_sibling_entry(generation, function)
    top = owner.modules.get(owner.root) if owner.is_plugin else None
    return top is not None and any(value is function for value in list(vars(top).values()))


def _is_sibling_entry(generation: Generation, function: Callable[..., Any]) -> bool:
    module, own = function.__module__, (generation.unit.entry or "").partition(":")[0]
    return module != own and any(unit.entry == module for unit in generation.scope.units.values())
