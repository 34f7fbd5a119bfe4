"""One loaded version of a unit: its modules, and the versions of others that it imports."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import Any, NamedTuple, Protocol

from hotplug.base import exceptions
from hotplug.base.origin import MARK
from hotplug.concurrency import threads
from hotplug.concurrency.threads import task_id
from hotplug.hooks.model.provider import GenerationState, Provider
from hotplug.hooks.registry import Registry
from hotplug.loading import caches
from hotplug.loading.compiler import compile_file
from hotplug.loading.lifetime import KeepStore, Lifetime
from hotplug.loading.module_locks import module_lock
from hotplug.loading.requirements.metadata import NO_NEEDS
from hotplug.loading.snapshot import SnapshotFinder, SnapshotLoader, wrap_reload
from hotplug.loading.visibility import ModuleVisibility
from hotplug.sources.resources.source import Resources
from hotplug.sources.unit import Unit


class _ExecutingGeneration:
    """Records, for each thread and greenlet, the generation whose top-level code it is running."""

    _local = threads.native_local()

    @property
    def generation(self) -> Generation | None:
        found: Generation | None = self._local.__dict__.get(task_id())
        return found

    @generation.setter
    def generation(self, generation: Generation | None) -> None:
        if generation is None:
            self._local.__dict__.pop(task_id(), None)
        else:
            self._local.__dict__[task_id()] = generation


executing = _ExecutingGeneration()


class Scope(Protocol):
    """Where a generation finds other units: its reload while it loads, then the host's state."""

    @property
    def prefix(self) -> str: ...

    @property
    def units(self) -> Mapping[str, Unit]: ...

    @property
    def resources(self) -> Resources: ...

    def follow(self, name: str, reader: Generation) -> Unit:
        """Return the unit of a resource, which is among `units` from now on."""

    def provide(self, name: str) -> Generation:
        """Return the generation to import under a unit's name, or raise `ModuleNotFoundError`."""

    def admit(self, generation: Generation) -> None:
        """Check a generation before any of its code runs. Raises `LoadError`."""

    def note_import(self, importer: Generation) -> None:
        """Hear that a generation's `imports` or `retry_on` have grown."""

    def note_late_read(self, reader: Generation, unit: Unit) -> None:
        """Hear that a resource has become part of a live generation, and so of its rollback."""


class ImportedCopy(NamedTuple):
    """A module that Python's own importer has made from one of a generation's files."""

    module: str
    spec: object
    """The module's `__spec__`, which changes if Python runs the file again."""
    data: bytes
    """The source that the module is taken to run."""


class Reads:
    """What a generation remembers of its configuration and data, beside their units."""

    def __init__(self) -> None:
        self.late: dict[object, Callable[[Generation], object]] = {}
        """For each read made after its load, a function that makes it again in a successor."""
        self.late_names: set[str] = set()
        """The resources that only those reads have asked for."""
        self.results: dict[object, Any] = {}
        """What `config` has returned, by class."""
        self.shown: dict[str, dict[str, Any]] = {}
        """By plugin, its configuration as `status` shows it, with references for secrets."""


class Generation(Provider):
    """One loaded version of a unit. It owns its modules, and runs each on first use.

    Any thread may import one of those modules, so `module_lock` guards the running of each.
    """

    registry: Registry
    warnings: tuple[str, ...] = ()
    """What `status` says of modules that it uses, and that will not reload with it."""

    def __init__(
        self, unit: Unit, number: int, scope: Scope, registry: Registry, store: KeepStore
    ) -> None:
        code = () if unit.is_resource else unit.files.values()
        sources = {file.path: file.data for file in code if not file.is_namespace}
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
        """The units behind its failed imports, as each then was. A change to one reloads it.

        These are the units that it could not import, and all that those imported in turn.
        """
        self.failed_imports: set[str] = set()
        """The names in `retry_on` that its own code tried to import."""
        self.looked_up: set[str] = set()
        """The units in `imports` that it looked up with `import_module` as it loaded."""
        self.views: dict[str, ModuleType] = {}
        """By name, its private stand-ins for the packages that lie above units."""
        self.import_cache: dict[tuple[object, ...], ModuleType] = {}
        """The result of each `import` statement in a function, once that can no longer change."""
        self.plain_names: dict[str, bool] = {}
        """For each NAME, whether `import NAME` in its code means a unit in a plugins folder."""
        self.found_on_path: dict[str, tuple[str, Unit, str]] = {}
        """The root, unit and subpackage of each name found in a package's folder on `sys.path`."""
        self.copies: dict[str, ImportedCopy] = {}
        """By path, those of its files that are also loaded as ordinary modules."""
        self.reads: Reads | None = None
        """What it has asked for with `config` and `read_bytes`. Most generations have none."""
        self.created = time.time()
        self.failure: BaseException | None = None
        """The error that ended its load. Later importers get it too, so the code runs only once."""
        self.is_shared = False
        """Whether a module of the program has imported it, and so would keep it after a reload."""
        self.warned: set[str] = set()
        """The hook points for which the log has already named an unmatched implementation."""
        self.lifetime = Lifetime(store, lambda text: _mentions(sources, text))
        self.visibility = ModuleVisibility(self.modules, sources)
        self._code: dict[str, CodeType] = {}
        self._unfinished: set[str] = set()
        self._admitted = False
        self._failed_at: TracebackType | None = None

    def import_closure(self) -> list[Generation]:
        """Return this generation, followed by all that it imports directly or indirectly."""
        found, seen = [self], {self}
        for generation in found:
            new = [other for other in list(generation.imports.values()) if other not in seen]
            seen.update(new)
            found += new
        return found

    def has_module(self, name: str) -> bool:
        return name.removeprefix(self.root) in self.unit.files

    def is_running(self, name: str) -> bool:
        return name in self._unfinished

    @property
    def has_final_modules(self) -> bool:
        """Whether its modules are permanent: none is half run, or belongs to Python's importer."""
        return not (self._unfinished or self.unit.fixed)

    def code(self, name: str) -> CodeType:
        if name not in self._code:
            self._code[name] = compile_file(self.unit.files[name.removeprefix(self.root)], self)
        return self._code[name]

    def admit(self) -> None:
        """Run the checks that come before its code. Once they have passed, this does nothing."""
        if self.failure is not None:
            # Without this, the traceback would grow by the frames of each importer in turn.
            raise BaseException.with_traceback(self.failure, self._failed_at)
        if not self._admitted:
            self._admitted = True
            try:
                self.scope.admit(self)
            except BaseException as error:
                self.fail(error)
                self._admitted = self.state is GenerationState.LOADING
                raise
            if self.state is GenerationState.LOADING and not self.unit.fixed:
                self._stage()

    def fail(self, error: BaseException) -> None:
        if self.state is GenerationState.LOADING and self.failure is None:
            self.failure, self._failed_at = error, exceptions.traceback_of(error)

    def _stage(self) -> None:
        """Make the loading thread see this generation wherever an older one is listed."""
        self.visibility.stage_lines()
        for name in (self.root + suffix for suffix in self.unit.files):
            if name in sys.modules:
                self.visibility.stage_module(name, self.module)

    def hide(self, names: Iterable[str], load: Callable[[str], ModuleType]) -> None:
        """Keep this load from finding modules whose source is gone. `load` raises the error."""
        for name in names:
            # These two ignore an error from a module in `sys.modules`, or pass it on as a crash.
            must_be_absent = self.mentions("find_spec") or self.mentions("__import__")
            self.visibility.hide_module(name, load, must_be_absent)

    def mentions(self, text: str) -> bool:
        return _mentions(self.sources, text)

    def module(self, name: str) -> ModuleType:
        """Return one of its own modules, and run it first if this is its first use."""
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
        outer, executing.generation = executing.generation, self
        self._unfinished.add(name)
        try:
            code = self.code(name)
            caches.clear_typing()
            caches.adapt_disk_caches()
            module = self.modules[name] = self._create(name)
            if self.state is GenerationState.LIVE:
                self.visibility.list_module(name)
            else:
                self.visibility.stage_module(name, self.module)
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
            executing.generation = outer

    def _create(self, name: str) -> ModuleType:
        file = self.unit.files[name.removeprefix(self.root)]
        folders = [os.path.dirname(file.path)] if file.is_package else None
        loader: Any = SnapshotLoader(name, file)
        spec = importlib.util.spec_from_file_location(
            name, file.path, loader=loader, submodule_search_locations=folders
        )
        assert spec is not None
        spec.has_location = not file.is_namespace
        module = importlib.util.module_from_spec(spec)
        setattr(module, MARK, self)
        if folders:
            SnapshotFinder.install(folders[0], name)
        if b"reload" in file.data:
            wrap_reload()
        return module

    def _import_fixed(self, name: str) -> ModuleType:
        """Leave a package that can be loaded only once to Python's own importer."""
        outer, executing.generation = executing.generation, self
        try:
            return importlib.import_module(name)
        finally:
            executing.generation = outer

    def begin_trial(self, scope: Scope, serving: Generation | None, is_looked_up: bool) -> None:
        """Make it a candidate. Until it is published, only its code finds it in `sys.modules`.

        If its modules may be looked up by name, even those that have not run need an entry there.
        """
        self.scope = scope
        if self.state is not GenerationState.LOADING:
            return
        self.move_to(GenerationState.CANDIDATE)
        self.lifetime.has_loaded = True
        for name in (self.root + suffix for suffix in self.unit.files if not self.unit.fixed):
            if serving and serving.has_module(name) and (is_looked_up or name in self.modules):
                load_old = functools.partial(serving.module, name)
                self.visibility.stage_beside(name, self.module, load_old)
            elif is_looked_up and name not in self.modules:
                self.visibility.stage_beside(name, self.module, None)
        self.visibility.show_only_if(_is_in_candidate)

    def publish(self, scope: Scope) -> None:
        """Show it to every thread in `sys.modules` and `linecache`. The commit calls this."""
        self.scope = scope
        self.visibility.publish()
        self.lifetime.go_live()
        self._name_in_parent(self.modules.get(self.root))

    def retire(self, scope: Scope) -> None:
        """Take it out of `sys.modules` and `linecache`, after a commit or a failed load."""
        caches.clear_typing()
        if self.state is GenerationState.LOADING:
            self.move_to(GenerationState.DISCARDED)
            self.scope, self.failure, self._failed_at = scope, None, None
            self.visibility.undo()
        elif self.state is GenerationState.CANDIDATE:
            self.move_to(GenerationState.RETIRED)
            self.scope = scope
            self.visibility.undo()
        elif self.state is GenerationState.LIVE:
            self.move_to(GenerationState.RETIRED)
            self.visibility.withdraw(list(self.modules))
            if self.lifetime.store.live is self.lifetime:
                self.lifetime.store.hand_to(None)
            if self.root not in sys.modules:
                self._name_in_parent(None)

    def _name_in_parent(self, module: ModuleType | None) -> None:
        """If this is an installed package inside a namespace package, set its attribute there."""
        parent, _, child = self.root.rpartition(".")
        if self.unit.module and not self.unit.fixed and parent in sys.modules:
            namespace = vars(sys.modules[parent])
            if module:
                namespace[child] = module
            else:
                namespace.pop(child, None)


def _is_in_candidate() -> bool:
    """Whether the innermost plugin code on this thread's stack is a candidate's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if isinstance(origin := frame.f_globals.get(MARK), Generation):
            return origin.state is GenerationState.CANDIDATE
        frame = frame.f_back
    return False


def _mentions(sources: Mapping[str, bytes], text: str) -> bool:
    wanted = text.encode("utf-8", "replace")
    return any(wanted in data for data in sources.values())
