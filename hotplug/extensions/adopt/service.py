"""Begins adoption for a host, and warns of what the program turns out to lack or not to call."""

from __future__ import annotations

import math
import time
from weakref import WeakKeyDictionary

from hotplug.base import log
from hotplug.base.errors import did_you_mean
from hotplug.extensions.adopt.extension import AdoptExtension
from hotplug.host.engine import Engine, Service
from hotplug.host.events import warn_of_unmatched
from hotplug.host.state import status
from hotplug.loading.generation import Generation

_CHECK_EVERY = 0.25
_MANAGER_TIMEOUT = 3.0


class AdoptionService(Service):
    """A service of the engine, made before the first load.

    A program makes its managers and hooks bit by bit, so the warnings wait for a pause in that.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._adoption = adoption = engine.registry.extension(AdoptExtension)
        self._seen = adoption.seen
        self._seen_at = self._changed_at = time.monotonic()
        self._listed: frozenset[str] | None = None
        """These are the project names in the last warning."""
        self._logged: WeakKeyDictionary[Generation, set[str]] = WeakKeyDictionary()
        """For each generation, these are the parts of its status that are in the log already."""
        adoption.on_change = self._note_change
        adoption.begin(engine.settings.adopt or "", engine.settings.group)
        self._keep_checking()

    def stop(self) -> None:
        self._warn(now=math.inf)

    def after_fork(self) -> None:
        self._listed = self._adoption.seen - {"hotplug"}
        self._keep_checking()

    def _keep_checking(self) -> None:
        self._engine.every(_CHECK_EVERY, lambda: self._warn(time.monotonic()))

    def _note_change(self) -> None:
        self._changed_at = time.monotonic()

    def _warn(self, now: float) -> None:
        if self._seen != self._adoption.seen:
            self._seen, self._seen_at = self._adoption.seen, time.monotonic()
        if now > self._seen_at + _MANAGER_TIMEOUT:
            self._warn_of_project()
        if now > self._changed_at + _CHECK_EVERY and (known := self._adoption.hook_names()):
            declared = status.declared_hooks(self._engine.registry)
            for provider in self._engine.registry.current.providers:
                assert isinstance(provider, Generation)
                self._warn_of_hooks(provider, known, declared)
                self._warn_of_status(provider)

    def _warn_of_status(self, plugin: Generation) -> None:
        description, logged = (
            self._adoption.describe(plugin),
            self._logged.setdefault(plugin, set()),
        )
        problems = [description.problem.message] if description.problem else []
        for text in (*problems, *description.warnings):
            if text not in logged:
                logged.add(text)
                log.warning(f"{plugin.label}: {text}", in_status=True)

    def _warn_of_project(self) -> None:
        """Warn again when other names appear: the program may start slowly, or run in workers."""
        project, seen = self._adoption.project, self._seen - {"hotplug"}
        if project in seen or seen == self._listed:
            return
        self._listed = seen
        if seen or self._engine.role.is_first:
            others = f"it has made them for {', '.join(map(repr, sorted(seen)))}" if seen else ""
            advice = did_you_mean(project, seen) or "; one made later is still adopted"
            log.warning(
                f"adopt: the program has made no pluggy manager for {project!r} so far; "
                f"{others or 'it has made none at all'}{advice}"
            )

    def _warn_of_hooks(self, plugin: Generation, known: set[str], declared: set[str]) -> None:
        project, theirs = self._adoption.project, self._adoption.impls(plugin)
        for hook in known.intersection(plugin.impls) - declared - plugin.warned:
            message = f"{hook} is a hook of {project}; use its `hookimpl`, not hotplug's"
            warn_of_unmatched(plugin, plugin.impls[hook][0], message)
        for hook in set(status.unmatched_in(theirs, known)) - plugin.warned:
            advice = did_you_mean(hook, known) or "; it is called once there is one"
            message = f"{project} has no hook named {hook!r}{advice}"
            warn_of_unmatched(plugin, theirs[hook][0], message)
