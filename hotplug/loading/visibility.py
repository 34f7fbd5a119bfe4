"""Controls what the rest of the process sees of a generation in `sys.modules` and `linecache`.

A module has to be in `sys.modules` while it loads, because dataclasses and others look it up
there. Yet the generation that serves must not notice a load, which may be slow and may fail. So
the new generation is first staged: each entry that both need becomes a switch, which shows the
new generation to the loading thread and the old one to all others. The commit then publishes it.
During a trial the switches stay, and show the new generation to its own code.
"""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from hotplug.base.origin import source_lines
from hotplug.concurrency.threads import task_id


class _ModuleChoice:
    """Picks the new module for the loading thread, and the old one for all others.

    Somebody may keep the switch after the load. So the end of the load sets `old` or `new` to
    `None`, and from then on every thread gets the module that is left.
    """

    def __init__(self, old: Any, new: Callable[[bool], Any]) -> None:
        self.old = old
        self.new: Callable[[bool], Any] | None = new
        self.load_old: Callable[[], Any] | None = None
        """During a trial, this runs the serving generation's module, if that has yet to run."""
        loader = task_id()
        self.sees_new: Callable[[], bool] = lambda: task_id() == loader

    def pick(self, importing: bool = False) -> Any:
        old, new = self.old, self.new
        if new and ((old is None and not self.load_old) or self.sees_new()):
            return new(importing) or old
        return self.load_old() if old is None and importing and self.load_old else old


class _ModuleSwitch(ModuleType):
    """Stands in `sys.modules` during a load, and forwards each access to the chosen module."""

    __slots__ = ("_choice",)

    def __getattribute__(self, name: str) -> Any:
        # importlib reads `__spec__` when it finds a module in `sys.modules`. That is the only
        # sign that the module is being imported, and so has to run now.
        importing = name == "__spec__" and "importlib" in sys._getframe(1).f_code.co_filename
        return getattr(_choice_of(self).pick(importing), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_choice_of(self).pick(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_choice_of(self).pick(), name)


def _new_switch(name: str, new: Callable[[bool], Any]) -> _ModuleSwitch:
    switch = _ModuleSwitch(name)
    object.__setattr__(switch, "_choice", _ModuleChoice(sys.modules.get(name), new))
    return switch


def _choice_of(switch: _ModuleSwitch) -> _ModuleChoice:
    choice: _ModuleChoice = object.__getattribute__(switch, "_choice")
    return choice


class _LinecacheEntry:
    """The source of one file as it was loaded, in the shape of a `linecache` entry.

    It is decoded when first read. It has no modification time, so `checkcache` leaves it alone.
    While `old` is set, threads other than the loading one read that entry instead.
    """

    def __init__(self, path: str, data: bytes, old: Any = None) -> None:
        self.path, self.data, self.old = path, data, old
        self.loader: object = task_id()
        self._lines: list[str] | None = None

    def __len__(self) -> int:
        return 4

    def __getitem__(self, index: int) -> Any:
        if (old := self.old) is not None and self.loader != task_id():
            return old[index]
        if self._lines is None:
            self._lines = source_lines(self.data)
        return (len(self.data), None, self._lines, self.path)[index]


_cache: dict[str, Any] = linecache.cache


class ModuleVisibility:
    """One generation's entries in `sys.modules` and `linecache`."""

    def __init__(self, modules: Mapping[str, ModuleType], sources: Mapping[str, bytes]) -> None:
        self._modules, self._sources = modules, sources
        self._staged: dict[str, ModuleType] = {}
        self._removed: dict[str, ModuleType] = {}
        self._lines: dict[str, _LinecacheEntry] = {}
        self._sees_new: Callable[[], bool] | None = None

    def stage_lines(self) -> None:
        """Show the generation's source to this thread."""
        for path, data in self._sources.items():
            old = _cache.get(path)
            entry = _LinecacheEntry(path, data, old if isinstance(old, _LinecacheEntry) else None)
            _cache[path] = self._lines[path] = entry

    def stage_module(self, name: str, load: Callable[[str], ModuleType]) -> None:
        """Show a module to this thread. `load` runs one that is looked up by name too early."""
        old = sys.modules.get(name)
        if old is None or old is self._modules.get(name):
            self._staged[name] = sys.modules[name] = self._modules[name]
        elif old is not self._staged.get(name) or type(old) is not _ModuleSwitch:
            switch = _new_switch(name, lambda now: load(name) if now else self._modules.get(name))
            if self._sees_new:
                _choice_of(switch).sees_new = self._sees_new
            self._staged[name] = sys.modules[name] = switch

    def stage_beside(
        self, name: str, load: Callable[[str], ModuleType], load_old: Callable[[], Any] | None
    ) -> None:
        """Stage a module that either side of a trial may not have run yet, as a switch."""
        if sys.modules.get(name) is self._modules.get(name):
            sys.modules.pop(name, None)
        if type(switch := sys.modules.get(name)) is not _ModuleSwitch:
            switch = _new_switch(name, lambda now: load(name) if now else self._modules.get(name))
        _choice_of(switch).load_old = load_old
        self._staged[name] = sys.modules[name] = switch

    def list_module(self, name: str) -> None:
        """Show a module that a live generation has just made, leaving a candidate its own."""
        if type(shown := sys.modules.get(name)) is _ModuleSwitch and _choice_of(shown).load_old:
            _choice_of(shown).old = self._modules[name]
        else:
            sys.modules[name] = self._modules[name]

    def hide_module(self, name: str, load: Callable[[str], ModuleType], remove: bool) -> None:
        """Make this thread's import of an old module call `load`, or take the module out."""
        if type(sys.modules.get(name)) is not ModuleType:
            return  # It is absent, or another generation of this reload has hidden it.
        if remove:
            self._removed[name] = sys.modules.pop(name)
        else:
            switch = _new_switch(name, lambda now: load(name) if now else None)
            self._staged[name] = sys.modules[name] = switch

    def show_only_if(self, sees_new: Callable[[], bool]) -> None:
        """After the load, let `sees_new` say who gets the staged modules."""
        self._restore_removed()
        self._sees_new = sees_new
        for shown in self._staged.values():
            if type(shown) is _ModuleSwitch:
                _choice_of(shown).sees_new = sees_new
        for entry in self._lines.values():
            entry.loader = None

    def _restore_removed(self) -> None:
        """The old modules stay listed until their own generation retires."""
        while self._removed:
            sys.modules.setdefault(*self._removed.popitem())

    def undo_module(self, name: str) -> None:
        """Put back the entry that was in `sys.modules` before this module was staged."""
        shown, old = self._staged.pop(name, None), None
        if type(shown) is _ModuleSwitch:
            choice = _choice_of(shown)
            choice.new, old = None, choice.old
        if shown is not None and sys.modules.get(name) is shown:
            if old is None:
                del sys.modules[name]
            else:
                sys.modules[name] = old

    def undo(self) -> None:
        """Put back every entry as it was before the load, which has failed."""
        self._restore_removed()
        for name in list(self._staged):
            self.undo_module(name)
        for path, entry in self._lines.items():
            if _cache.get(path) is not entry:
                continue
            if entry.old:
                _cache[path] = entry.old
            else:
                _cache.pop(path, None)

    def publish(self) -> None:
        """Show the generation to every thread."""
        self._restore_removed()
        for name in self._staged.keys() - self._modules.keys():
            self.undo_module(name)
        for shown in self._staged.values():
            if type(shown) is _ModuleSwitch:
                _choice_of(shown).old = _choice_of(shown).load_old = None
        self._staged.clear()
        sys.modules.update(self._modules)
        for entry in self._lines.values():
            entry.old = None
        self.renew_lines()

    def renew_lines(self) -> None:
        _cache.update(self._lines)

    def has_lost_lines(self) -> bool:
        """Whether its source is gone from `linecache`, as after a call of `clearcache`."""
        return any(not isinstance(_cache.get(path), _LinecacheEntry) for path in self._lines)

    def withdraw(self, names: Iterable[str]) -> None:
        """Remove the entries of a retired generation, unless a successor has replaced them."""
        for name in names:
            if sys.modules.get(name) is self._modules.get(name):
                sys.modules.pop(name, None)
        for path, entry in self._lines.items():
            if _cache.get(path) is entry:
                _cache.pop(path, None)
