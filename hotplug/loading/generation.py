"""One loaded version of a unit: its modules, and the versions of others that it imports."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, Protocol

from hotplug.base.origin import MARK, DecryptedSource
from hotplug.concurrency import threads
from hotplug.concurrency.threads import task_id
from hotplug.hooks.model.provider import GenerationState, Provider
from hotplug.hooks.registry import Registry
from hotplug.loading.compiler import compile_file
from hotplug.loading.lifetime import KeepStore, Lifetime
from hotplug.loading.module_locks import module_lock
from hotplug.loading.requirements.metadata import NO_NEEDS
from hotplug.loading.visibility import ModuleVisibility
from hotplug.sources.unit import SourceFile, Unit


class _Running:
    _local = threads.native_local()

    @property
    def generation(self) -> Generation | None:
        """The one whose top-level code this thread or greenlet is in."""
        found: Generation | None = self._local.__dict__.get(task_id())
        return found

    @generation.setter
    def generation(self, generation: Generation | None) -> None:
        if generation is None:
            self._local.__dict__.pop(task_id(), None)
        else:
            self._local.__dict__[task_id()] = generation


running = _Running()


class Scope(Protocol):
    """Where a generation finds the others: its change while it loads, and then the live set."""

    @property
    def prefix(self) -> str: ...

    @property
    def units(self) -> Mapping[str, Unit]: ...

    def provide(self, name: str) -> Generation:
        """The generation to import under a unit's name. Raises `ModuleNotFoundError`."""

    def admit(self, generation: Generation) -> None:
        """Called before any of a generation's code runs. Raises `LoadError`."""


class Generation(Provider):
    def __init__(
        self, unit: Unit, number: int, scope: Scope, registry: Registry, store: KeepStore
    ) -> None:
        sources = {file.path: file.data for file in unit.files.values() if not file.is_namespace}
        super().__init__(unit.module or unit.name, number, sources, registry)
        self.name, self.unit, self.is_plugin = unit.name, unit, unit.is_plugin
        self.root = unit.module or f"{scope.prefix}.{unit.name}"
        """The name of its top module."""
        self.scope = scope
        self.needs = NO_NEEDS
        self.modules: dict[str, ModuleType] = {}
        self.imports: dict[str, Generation] = {}
        """The generation of each unit that it imports."""
        self.retry_on: dict[str, Unit | None] = {}
        """What it tried to import in vain, or what that in turn imported, as each then was."""
        self.failed_imports: set[str] = set()
        """The names in `retry_on` that it asked for itself."""
        self.by_name: set[str] = set()
        """The units in `imports` that it looked up with `import_module` as it loaded."""
        self.views: dict[str, ModuleType] = {}
        self.imported: dict[tuple[object, ...], ModuleType] = {}
        """What each `import` in a function gives, by statement and package, once that is final."""
        self.plain_names: dict[str, bool] = {}
        self.failure: BaseException | None = None
        """What its top module raised in this load, which therefore does not run it again."""
        self.is_shared = False
        """Whether a module of the program has imported it, and so would keep it after a reload."""
        self.warned: set[str] = set()
        self.lifetime = Lifetime(store, lambda text: _mentions(sources, text))
        self.visibility = ModuleVisibility(self.modules, sources)
        self._code: dict[str, CodeType] = {}
        self._unfinished: set[str] = set()
        self._admitted = False

    def import_closure(self) -> list[Generation]:
        """Itself and all that it imports, directly or not."""
        found = [self]
        for generation in found:
            found += [other for other in list(generation.imports.values()) if other not in found]
        return found

    def has_module(self, name: str) -> bool:
        return name.removeprefix(self.root) in self.unit.files

    def is_running(self, name: str) -> bool:
        return name in self._unfinished

    @property
    def is_at_rest(self) -> bool:
        """Whether it has its modules for good: none is half run, or is Python's own to replace."""
        return not (self._unfinished or self.unit.fixed)

    def code(self, name: str) -> CodeType:
        if name not in self._code:
            self._code[name] = compile_file(self.unit.files[name.removeprefix(self.root)], self)
        return self._code[name]

    def admit(self) -> None:
        """Check what can be checked before its code runs, once."""
        if self.failure:
            raise self.failure
        if not self._admitted:
            self._admitted = True
            try:
                self.scope.admit(self)
            except BaseException as error:
                self.fail(error)
                self._admitted = self.state is GenerationState.LOADING
                raise
            if self.state is GenerationState.LOADING and not self.unit.fixed:
                self._begin_trial()

    def fail(self, error: BaseException) -> None:
        if self.state is GenerationState.LOADING:
            self.failure = self.failure or error

    def _begin_trial(self) -> None:
        self.visibility.try_lines()
        for name in (self.root + suffix for suffix in self.unit.files):
            if name in sys.modules:
                self.visibility.try_module(name, self.module)

    def module(self, name: str) -> ModuleType:
        """One of its own modules, run on first use as Python would run it."""
        module = self.modules.get(name)
        if module is not None and name not in self._unfinished and name in self.modules:
            return module
        self.admit()
        if self.unit.fixed:
            return self._import_fixed(name)
        parent, _, child = name.rpartition(".")
        package = self.module(parent) if name != self.root else None
        with module_lock((self, name)):
            if name in self.modules:
                return self.modules[name]
            if not self.has_module(name):
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            module = self._run(name)
            if package is not None:
                setattr(package, child, module)
            return module

    def _run(self, name: str) -> ModuleType:
        outer, running.generation = running.generation, self
        self._unfinished.add(name)
        try:
            code = self.code(name)
            module = self.modules[name] = self._create(name)
            if self.state is GenerationState.LIVE:
                sys.modules[name] = module
            else:
                self.visibility.try_module(name, self.module)
            exec(code, vars(module))
            return module
        except BaseException as error:
            if self.state is GenerationState.LIVE:
                sys.modules.pop(name, None)
            self.visibility.undo_module(name)
            self.modules.pop(name, None)
            if name == self.root:
                self.fail(error)
            raise
        finally:
            if self.state in (GenerationState.RETIRED, GenerationState.DISCARDED):
                self.visibility.undo_module(name)
            self._unfinished.discard(name)
            running.generation = outer

    def _create(self, name: str) -> ModuleType:
        file = self.unit.files[name.removeprefix(self.root)]
        folders = [os.path.dirname(file.path)] if file.is_package else None
        loader: Any = _Loader(name, file)
        spec = importlib.util.spec_from_file_location(
            name, file.path, loader=loader, submodule_search_locations=folders
        )
        assert spec is not None
        spec.has_location = not file.is_namespace
        module = importlib.util.module_from_spec(spec)
        setattr(module, MARK, self)
        return module

    def _import_fixed(self, name: str) -> ModuleType:
        outer, running.generation = running.generation, self
        try:
            return importlib.import_module(name)
        finally:
            running.generation = outer

    def publish(self, scope: Scope) -> None:
        """Enter the process's tables, as part of the commit that makes it live."""
        self.scope = scope
        self.visibility.publish()
        self.lifetime.go_live()
        self._name_in_parent(self.modules.get(self.root))

    def retire(self, scope: Scope) -> None:
        """Leave the process's tables, after a commit or a failed load."""
        if self.state is GenerationState.LOADING:
            self.move_to(GenerationState.DISCARDED)
            self.scope, self.failure = scope, None
            self.visibility.undo()
        elif self.state is GenerationState.LIVE:
            self.move_to(GenerationState.RETIRED)
            self.visibility.withdraw(list(self.modules))
            if self.lifetime.store.live is self.lifetime:
                self.lifetime.store.hand_to(None)
            if self.root not in sys.modules:
                self._name_in_parent(None)

    def _name_in_parent(self, module: ModuleType | None) -> None:
        """An installed package may sit in a namespace package that is not ours."""
        parent, _, child = self.root.rpartition(".")
        if self.unit.module and not self.unit.fixed and parent in sys.modules:
            namespace = vars(sys.modules[parent])
            namespace.update({child: module}) if module else namespace.pop(child, None)


def _mentions(sources: Mapping[str, bytes], text: str) -> bool:
    wanted = text.encode("utf-8", "replace")
    return any(wanted in data for data in sources.values())


class _Loader(SourceFileLoader):
    """Answers from the bytes that were loaded. Resources still come from the package's folder."""

    def __init__(self, name: str, file: SourceFile) -> None:
        super().__init__(name, file.path)
        self._data = file.data

    def get_data(self, path: str) -> bytes:
        is_ours = path == self.path and not isinstance(self._data, DecryptedSource)
        return self._data if is_ours else super().get_data(path)

    def get_source(self, fullname: str) -> str | None:
        return None if isinstance(self._data, DecryptedSource) else super().get_source(fullname)

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._data, self.path, "exec", dont_inherit=True)
