"""What the rest of the process sees of a generation: `sys.modules` and `linecache`.

A loading module has to be in `sys.modules`, for dataclasses among others. Yet the generation that
serves must not notice a load, which may be slow and may fail. So until the commit, each entry
that both need is a switch, which shows the new generation to the loading thread alone.
"""

from __future__ import annotations

import linecache
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from hotplug.base.origin import source_lines


class _Choice:
    """Picks between an old and a new thing by thread, and for good once one of them is dropped."""

    def __init__(self, old: Any, new: Callable[[bool], Any]) -> None:
        self.old = old
        self.new: Callable[[bool], Any] | None = new
        self.thread = threading.get_ident()

    def pick(self, importing: bool = False) -> Any:
        old, new = self.old, self.new
        if new and (old is None or self.thread == threading.get_ident()):
            return new(importing) or old
        return old


class _ModuleSwitch(ModuleType):
    __slots__ = ("_choice",)

    def __getattribute__(self, name: str) -> Any:
        # importlib reads `__spec__` when it finds a module in `sys.modules`.
        importing = name == "__spec__" and "importlib" in sys._getframe(1).f_code.co_filename
        return getattr(_choice_of(self).pick(importing), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_choice_of(self).pick(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_choice_of(self).pick(), name)


def _choice_of(switch: _ModuleSwitch) -> _Choice:
    choice: _Choice = object.__getattribute__(switch, "_choice")
    return choice


class _Lines:
    """A `linecache` entry that decodes when first read, and that `checkcache` leaves alone."""

    def __init__(self, path: str, data: bytes, old: Any = None) -> None:
        self.path, self.data, self.old = path, data, old
        self.thread = threading.get_ident()
        self._lines: list[str] | None = None

    def __len__(self) -> int:
        return 4

    def __getitem__(self, index: int) -> Any:
        if (old := self.old) is not None and self.thread != threading.get_ident():
            return old[index]
        if self._lines is None:
            self._lines = source_lines(self.data)
        return (len(self.data), None, self._lines, self.path)[index]


_cache: dict[str, Any] = linecache.cache


class ModuleVisibility:
    """One generation's entries in `sys.modules` and `linecache`."""

    def __init__(self, modules: Mapping[str, ModuleType], sources: Mapping[str, bytes]) -> None:
        self._modules, self._sources = modules, sources
        self._trial: dict[str, ModuleType] = {}
        self._lines: dict[str, _Lines] = {}

    def try_lines(self) -> None:
        for path, data in self._sources.items():
            old = _cache.get(path)
            entry = _Lines(path, data, old if isinstance(old, _Lines) else None)
            _cache[path] = self._lines[path] = entry

    def try_module(self, name: str, load: Callable[[str], ModuleType]) -> None:
        """Show a module to this thread. `load` runs one that is looked up by name too early."""
        old = sys.modules.get(name)
        if old is None or old is self._modules.get(name):
            self._trial[name] = sys.modules[name] = self._modules[name]
        elif old is not self._trial.get(name) or type(old) is not _ModuleSwitch:
            switch = _ModuleSwitch(name)
            choice = _Choice(old, lambda now: load(name) if now else self._modules.get(name))
            object.__setattr__(switch, "_choice", choice)
            self._trial[name] = sys.modules[name] = switch

    def undo_module(self, name: str) -> None:
        shown, old = self._trial.pop(name, None), None
        if type(shown) is _ModuleSwitch:
            choice = _choice_of(shown)
            choice.new, old = None, choice.old
        if shown is not None and sys.modules.get(name) is shown:
            if old is None:
                del sys.modules[name]
            else:
                sys.modules[name] = old

    def undo(self) -> None:
        """The load has failed: put back what was there."""
        for name in list(self._trial):
            self.undo_module(name)
        for path, entry in self._lines.items():
            if _cache.get(path) is entry:
                _cache.update({path: entry.old}) if entry.old else _cache.pop(path, None)

    def publish(self) -> None:
        """Show the generation to every thread."""
        for name in self._trial.keys() - self._modules.keys():
            self.undo_module(name)
        for shown in self._trial.values():
            if type(shown) is _ModuleSwitch:
                _choice_of(shown).old = None
        self._trial.clear()
        sys.modules.update(self._modules)
        for entry in self._lines.values():
            entry.old = None
        self.renew_lines()

    def renew_lines(self) -> None:
        _cache.update(self._lines)

    def has_lost_lines(self) -> bool:
        """True after someone has called `linecache.clearcache`."""
        return any(not isinstance(_cache.get(path), _Lines) for path in self._lines)

    def withdraw(self, names: Iterable[str]) -> None:
        """The generation has retired: remove whatever no successor has replaced."""
        for name in names:
            if sys.modules.get(name) is self._modules.get(name):
                sys.modules.pop(name, None)
        for path, entry in self._lines.items():
            if _cache.get(path) is entry:
                _cache.pop(path, None)
