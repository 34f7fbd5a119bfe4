"""Connects generations to Python's import system, for as long as any host runs.

`builtins.__import__` is wrapped, because only it sees which generation an `import` statement is
in. A finder answers look-ups by name, which get the newest generation.
"""

from __future__ import annotations

import builtins
import itertools
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from hotplug.base.origin import MARK
from hotplug.concurrency import locks
from hotplug.loading import tracebacks
from hotplug.loading.compiler import Import
from hotplug.loading.generation import Generation, Scope, executing
from hotplug.loading.imports import resolve
from hotplug.sources.unit import package_unit

_lock = locks.native_rlock()
_scopes: dict[str, Scope] = {}
_ordinary: Any = None
"""The `builtins.__import__` that was there before hotplug wrapped it."""


def attach(scope: Scope) -> str:
    """Serve a host's modules, and return the package under which its folders' units live."""
    global _ordinary
    with _lock:
        names = (f"hotplug_plugins_{n}" if n > 1 else "hotplug_plugins" for n in itertools.count(1))
        prefix = next(name for name in names if name not in sys.modules)
        sys.modules[prefix] = _RootPackage(prefix)
        _scopes[prefix] = scope
        if _PluginFinder not in sys.meta_path:
            sys.meta_path.insert(0, _PluginFinder)
        tracebacks.install()
        # The wrapper is never removed, because retired code may still import, and because
        # another library may have wrapped it in turn.
        if _ordinary is None:
            _ordinary, builtins.__import__ = builtins.__import__, _import
        return prefix


def detach(prefix: str) -> None:
    """Stop serving the modules of the host that `attach` gave this prefix."""
    with _lock:
        _scopes.pop(prefix, None)
        sys.modules.pop(prefix, None)


def after_fork() -> None:
    """In a forked child, free the lock if another thread of the parent held it."""
    locks.free_after_fork(_lock)


def _import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    # An import statement passes a tuple or None as `fromlist`. C code such as pickle's passes a
    # list. That is a look-up by name, which gets the newest generation.
    if type(globals) is not dict or MARK not in globals or type(fromlist) is list:
        module: ModuleType = _ordinary(name, globals, locals, fromlist, level)
        if locals is globals and globals and not level and type(fromlist) is not list:
            _note_shared(sys.modules.get(name))
        return module
    return _from_generation(name, globals, fromlist, level)


def _note_shared(module: ModuleType | None) -> None:
    """Record that the top level of one of the program's own modules has imported `module`."""
    if type(module) is ModuleType and (owner := vars(module).get(MARK)):
        owner.is_shared = True


def _from_generation(
    name: str, globals: dict[str, Any], fromlist: Sequence[str] | None, level: int
) -> ModuleType:
    importer: Generation = globals[MARK]
    names, package = tuple(fromlist or ()), globals.get("__package__")
    if (known := importer.import_cache.get((name, level, names, package))) is not None:
        return known
    return resolve.run_import(
        importer,
        Import(name, level, names),
        package,
        lambda wanted: _ordinary(name, globals, None, wanted, level),
    )


# `warnings` skips frames with such a file name, so `stacklevel` still finds the importing module.
_import.__code__ = _import.__code__.replace(co_filename="<hotplug importlib._bootstrap>")


class _RootPackage(ModuleType):
    """The package above a host's plugins. It holds none of them, and so keeps none alive."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "The plugins that hotplug has loaded.")
        # It has no file, but `Flask(__name__)` in a plugin takes the folder of this origin.
        spec = ModuleSpec(name, None, origin=f"./{name}", is_package=True)
        vars(self).update(__spec__=spec, __package__=name, __path__=[])

    def __getattr__(self, name: str) -> ModuleType:
        try:
            return sys.modules[f"{self.__name__}.{name}"]
        except KeyError:
            raise AttributeError(f"no plugin named {name!r} is loaded") from None

    def __setattr__(self, name: str, value: object) -> None:
        if not isinstance(value, ModuleType):
            super().__setattr__(name, value)


class _PluginFinder:
    """The `sys.meta_path` finder that answers look-ups by name, such as `import_module`'s."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        owner = _owner(name, path)
        if owner is None:
            return None
        if not owner.has_module(name):
            # Python's own finder must not load a file that is no part of what was loaded. In a
            # signed folder, that includes a file that could appear just after this check.
            if owner.unit.proofs is not None or PathFinder.find_spec(name, path):
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            return None
        file = owner.unit.files[name.removeprefix(owner.root)]
        loader: Any = _ForwardingLoader(owner)
        return ModuleSpec(name, loader, origin=file.path, is_package=file.is_package)


def _owner(name: str, path: Sequence[str] | None) -> Generation | None:
    """Return the generation that a look-up by name means, or `None` if no host serves the name."""
    top, _, rest = name.partition(".")
    loading = executing.generation
    if top in _scopes and rest and "." not in rest:
        scope = loading.scope if loading and loading.scope.prefix == top else _scopes[top]
        if rest in scope.units:
            return scope.provide(rest)
        if loading and loading.scope is scope:
            resolve.note_failed_import(loading, rest)
        return None
    if loading and not loading.unit.fixed and path is None:
        unit = loading.scope.units.get(package_unit(name))
        owner = loading.scope.provide(unit.name) if unit and not unit.fixed else None
    else:
        parent = sys.modules.get(name.rpartition(".")[0])
        owner = getattr(parent, "__dict__", {}).get(MARK)
    return owner if isinstance(owner, Generation) and not owner.unit.fixed else None


class _ForwardingLoader:
    """A loader that has the generation run the module, and gives that module to importlib."""

    def __init__(self, owner: Generation) -> None:
        self._owner = owner

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, owner = module.__name__, self._owner
        if MARK in vars(module):  # This is `importlib.reload`. A module runs once in a generation.
            return
        del sys.modules[name]
        loading: Generation | None = executing.generation
        if loading and loading.scope is owner.scope:
            loading.looked_up.add(owner.name)
            real = resolve.import_module(loading, name)
        else:
            real = owner.module(name)
        sys.modules.setdefault(name, real)
