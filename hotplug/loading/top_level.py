"""What a plugin's top-level code hands to hotplug by a call, such as `register`.

Each item is kept in the namespace of the module that made the call. An installed plugin's code
belongs to its package, which may have run before the plugin loads and is shared with others, so
the plugin finds its items there afterwards.
"""

from __future__ import annotations

import dataclasses
import sys
from types import FrameType, ModuleType
from typing import Any, TypeVar

from hotplug.base.errors import UsageError
from hotplug.base.reports import Place
from hotplug.hooks.model.unreachable import has_marked_members
from hotplug.loading.generation import Generation, executing

T = TypeVar("T")
_ITEMS = "__hotplug_items__"


@dataclasses.dataclass
class TopLevelValue:
    """One value that top-level code has handed over, with the place of the call."""

    caller: str
    value: Any
    file: str
    line: int
    plugin: str | None = None
    """This is the plugin that took it, so that two entry points never both do."""

    def place(self, plugin: Generation) -> Place:
        owners = (each for each in plugin.import_closure() if self.file in each.sources)
        return Place(self.file, self.line, origin=next(owners, plugin))


def register(plugin: T, /) -> T:
    """Make an object's marked methods this plugin's implementations, and return the object.

    Call it at the plugin's top level, as in `hotplug.register(Greeter())`.
    """
    if isinstance(plugin, type):
        raise UsageError(
            f"register needs an instance, not the class; write register({plugin.__name__}())"
        )
    if not has_marked_members(plugin):
        raise UsageError(
            f"register: this {type(plugin).__name__} has no marked methods, so nothing would "
            "call it; put @hookimpl on them"
        )
    hand_over("register", plugin)
    return plugin


def hand_over(caller: str, value: object) -> None:
    """Keep a value for the plugin whose top-level code is running, or raise `UsageError`."""
    generation, frame = executing.generation, _module_frame()
    module = frame.f_globals.get("__name__", "") if frame else ""
    if not (generation and frame and _is_inside(module, generation.root)):
        raise UsageError(
            f"{caller} works only in the top-level code of a plugin that a host is loading; "
            "in a test, load the file with the hotplug_app fixture"
        )
    if not (generation.is_plugin or generation.unit.module):
        raise UsageError(
            f"{caller} cannot be at the top of a helper, which belongs to no one plugin; "
            "put it in a function that the plugin calls"
        )
    if generation.has_been_live and module not in _entry_modules(generation):
        raise UsageError(
            f"{caller} works only while a plugin loads; import {module} at the plugin's top"
        )
    item = TopLevelValue(caller, value, frame.f_code.co_filename, frame.f_lineno)
    frame.f_globals.setdefault(_ITEMS, []).append(item)


def take(plugin: Generation, caller: str) -> list[TopLevelValue]:
    """Return what a plugin's top-level code has handed over through one function."""
    items = [item for module in modules_of(plugin) for item in vars(module).get(_ITEMS, ())]
    own = [item for item in items if item.caller == caller and item.plugin in (None, plugin.label)]
    for item in own:
        item.plugin = plugin.label
    return own


def modules_of(plugin: Generation) -> list[ModuleType]:
    """Return the modules of a plugin that have run, without those of another entry point."""
    if not plugin.unit.entry:
        return list(plugin.modules.values())
    entry = plugin.unit.entry.partition(":")[0]
    others = _entry_modules(plugin) - {entry}
    found: list[ModuleType] = []
    for package in plugin.imports.values():
        if _is_inside(entry, package.root):
            modules = (sys.modules if package.unit.fixed else package.modules).copy()
            names = (name for name in modules if _is_inside(name, package.root))
            found += (modules[name] for name in names if name not in others)
    return [module for module in found if type(module) is ModuleType]


def _entry_modules(generation: Generation) -> set[str]:
    units = list(generation.scope.units.values())
    return {unit.entry.partition(":")[0] for unit in units if unit.entry}


def _is_inside(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def _module_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame
