"""The host's side of `around` and adoption: starting, looking again, warning and undoing."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from hotplug.base import log, reports
from hotplug.base.errors import did_you_mean
from hotplug.concurrency.scheduler import Task, Wait
from hotplug.host.state import status
from hotplug.host.state.host_state import HostState
from hotplug.loading.generation import Generation

if TYPE_CHECKING:
    from hotplug.extensions.adopt.extension import AdoptExtension
    from hotplug.hooks.model.impls import Impl
    from hotplug.host.engine import Engine

_LOOK_EVERY = 0.25
_MANAGER_PATIENCE = 3.0


def collect(
    state: HostState,
    generation: Generation,
    plugin: object,
    is_borrowed: Callable[[Callable[..., Any]], bool],
) -> None:
    """Find a plugin's wrappers, and its implementations for the adopted project."""
    registry, settings, entry = state.registry, state.settings, generation.unit.entry
    if around := sys.modules.get(
        "hotplug.extensions.around.decorator"
    ):  # else no plugin has used it
        if getattr(around, "has_marked", False):
            generation.wrappers += around.find_wrappers(generation, plugin, is_borrowed)
        if generation.wrappers:
            from hotplug.extensions.around.extension import AroundExtension

            registry.extension(AroundExtension)
    if settings.adopt:
        from hotplug.extensions.adopt.extension import AdoptExtension
        from hotplug.extensions.adopt.plugin import distribution_of

        module = entry.partition(":")[0] if entry else generation.root
        guest = registry.extension(AdoptExtension).receive(generation, plugin, module, is_borrowed)
        if guest and entry:
            guest.is_installed = True
            guest.is_fixed = any(each.unit.fixed for each in generation.imports.values())
            guest.distribution = distribution_of(settings.group or "", generation.name)
        generation.guest = guest
    is_idle = not (generation.impls or generation.wrappers or generation.guest)
    if is_idle and (hints := dict(_hints(plugin, settings.adopt))):
        generation.strays = tuple(sorted(hints))
        log.warning(f"{generation.label}: {next(iter(hints.values()))}")


def _hints(plugin: object, adopted: str | None) -> Iterator[tuple[str, str]]:
    """Why a plugin answers nothing, if it was written for the program's own pluggy hooks."""
    names = vars(plugin) if type(plugin) is ModuleType else {}
    for name, value in list(names.items()):
        is_class = issubclass(type(value), type)
        if not (is_class or type(value) is FunctionType) or value.__module__ != names["__name__"]:
            continue
        if not is_class:
            for project in _projects(value) - {"hotplug", adopted}:
                why = f"is marked for the pluggy project {project!r}, which is not adopted"
                yield name, f"{name} {why}, so nothing calls it; start with --adopt {project}"
        for key, method in vars(value).items() if is_class and adopted else ():
            if adopted in _projects(method):
                advice = f"make it a function, or add `{key} = {name}().{key}` to the plugin"
                yield f"{name}.{key}", f"{name}.{key} is a method, so nothing calls it; {advice}"


def _projects(value: object) -> set[str]:
    """The pluggy projects that a function is marked for."""
    marks = vars(value).items() if type(value) is FunctionType else ()
    return {
        mark.removesuffix("_impl")
        for mark, options in marks
        if mark.endswith("_impl") and isinstance(options, dict) and "tryfirst" in options
    }


class Outposts:
    """A service of the engine, made before the first load."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._warnings: _Warnings | None = None
        self._watcher: object = None
        if project := engine.settings.adopt:
            from hotplug.extensions.adopt.extension import AdoptExtension

            adoption = engine.registry.extension(AdoptExtension)
            self._warnings = _Warnings(engine, adoption)
            adoption.begin(project)
        self._watch()

    def stop(self) -> None:
        self._watcher = None
        if self._warnings:
            self._warnings.give(now=math.inf)

    def after_fork(self) -> None:
        if self._warnings:
            self._warnings.after_fork()
        self._watch()

    def _watch(self) -> None:
        self._watcher = me = object()
        self._engine.scheduler.add(self._tend(me))

    def _tend(self, me: object) -> Task:
        """Catches what no import announces, such as a module that was loaded by hand."""
        registry = self._engine.registry

        def is_over() -> bool:
            return self._watcher is not me

        yield Wait(lambda: is_over() or registry.extensions)
        while not is_over():
            registry.poll_extensions()
            now = time.monotonic()
            if self._warnings:
                self._warnings.give(now)
            yield Wait(is_over, now + _LOOK_EVERY)


class _Warnings:
    """Of a project or a hook that the program turns out not to have, once it has settled."""

    def __init__(self, engine: Engine, adoption: AdoptExtension) -> None:
        self._engine, self._adoption = engine, adoption
        self._seen = adoption.seen
        self._seen_at = self._changed_at = time.monotonic()
        self._listed: frozenset[str] | None = None
        """The project names in the last warning."""
        adoption.on_change = self._note_change

    def give(self, now: float) -> None:
        if self._seen != self._adoption.seen:
            self._seen, self._seen_at = self._adoption.seen, time.monotonic()
        if now > self._seen_at + _MANAGER_PATIENCE:
            self._of_project()
        if now > self._changed_at + _LOOK_EVERY:
            self._of_hooks()

    def after_fork(self) -> None:
        self._listed = self._adoption.seen - {"hotplug"}

    def _note_change(self) -> None:
        self._changed_at = time.monotonic()

    def _of_project(self) -> None:
        """Again when other names appear: the program may be slow to start, or run in workers."""
        project, seen = self._adoption.project, self._seen - {"hotplug"}
        if project in seen or seen == self._listed:
            return
        self._listed = seen
        if seen or self._engine.handover.is_first_process:
            others = f"it has made them for {', '.join(map(repr, sorted(seen)))}" if seen else ""
            advice = did_you_mean(project, seen) or "; one made later is still adopted"
            log.warning(
                f"adopt: the program has made no pluggy manager for {project!r} so far; "
                f"{others or 'it has made none at all'}{advice}"
            )

    def _of_hooks(self) -> None:
        registry, project = self._engine.registry, self._adoption.project
        known, declared = self._adoption.hook_names(), status.declared_hooks(registry)
        for provider in registry.current.providers if known else ():
            assert isinstance(provider, Generation)
            for hook in (known & provider.impls.keys()) - declared - provider.warned:
                message = f"{hook} is a hook of {project}; use its `hookimpl`, not hotplug's"
                _warn_unmatched(provider, provider.impls[hook][0], message)
            theirs = provider.guest.impls if provider.guest else {}
            for hook in set(status.unmatched_in(theirs, known)) - provider.warned:
                advice = did_you_mean(hook, known) or "; it is called once there is one"
                message = f"{project} has no hook named {hook!r}{advice}"
                _warn_unmatched(provider, theirs[hook][0], message)


def _warn_unmatched(generation: Generation, impl: Impl, message: str) -> None:
    generation.warned.add(impl.hook)
    headline = f"{generation.label}: an implementation is unmatched"
    log.warning(reports.render(headline, impl.place.problem("mismatch", message)), in_status=True)
