"""The host's side of `around` and adoption: starting, looking again, warning and undoing."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from hotplug.base import log, reports
from hotplug.base.problems import did_you_mean
from hotplug.host import status
from hotplug.host.chores import Chore, Wait
from hotplug.host.ledger import Ledger
from hotplug.loading.generation import Generation

if TYPE_CHECKING:
    from hotplug.hooks.adopting.outpost import Adoption
    from hotplug.host.engine import Engine

_LOOK_EVERY = 0.25
_MANAGER_PATIENCE = 3.0


def collect(
    ledger: Ledger,
    generation: Generation,
    plugin: object,
    is_borrowed: Callable[[Callable[..., Any]], bool],
) -> None:
    """Find a plugin's wrappers, and its implementations for the adopted project."""
    registry, settings, entry = ledger.registry, ledger.settings, generation.unit.entry
    if around := sys.modules.get("hotplug.hooks.wrapping.around"):  # else no plugin has used it
        if getattr(around, "has_marked", False):
            generation.wrappers += around.find_wrappers(generation, plugin, is_borrowed)
        if generation.wrappers:
            from hotplug.hooks.wrapping.outpost import Wrapping

            registry.outpost(Wrapping)
    if settings.adopt:
        from hotplug.hooks.adopting.guests import distribution_of
        from hotplug.hooks.adopting.outpost import Adoption

        module = entry.partition(":")[0] if entry else generation.root
        guest = registry.outpost(Adoption).receive(generation, plugin, module, is_borrowed)
        if guest and entry:
            guest.is_installed = True
            guest.is_fixed = any(each.unit.fixed for each in generation.links.values())
            guest.distribution = distribution_of(settings.group or "", generation.name)
        generation.guest = guest
    if not (generation.impls or generation.wrappers or generation.guest):
        _warn_if_not_adopted(generation, plugin)


def _warn_if_not_adopted(generation: Generation, plugin: object) -> None:
    """A plugin that answers nothing may have been written for the program's own pluggy hooks."""
    for name, value in list(vars(plugin).items()) if type(plugin) is ModuleType else ():
        for mark, options in vars(value).items() if type(value) is FunctionType else ():
            is_mark = mark.endswith("_impl") and isinstance(options, dict) and "tryfirst" in options
            if is_mark and mark != "hotplug_impl" and value.__module__ == vars(plugin)["__name__"]:
                project = mark.removesuffix("_impl")
                log.warning(
                    f"{generation.label}: {name} is marked for the pluggy project {project!r}, "
                    f"which is not adopted, so nothing calls it; start with --adopt {project}"
                )
                return


class Outposts:
    """A service of the engine, made before the first load."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._registry = engine, engine.registry
        self._adoption: Adoption | None = None
        self._warn_at = math.inf
        self._changed_at = 0.0
        self._watcher: object = None
        if project := engine.settings.adopt:
            from hotplug.hooks.adopting.outpost import Adoption

            self._adoption = self._registry.outpost(Adoption)
            self._adoption.on_change = self._note_change
            self._adoption.begin(project)
            self._warn_at = time.monotonic() + _MANAGER_PATIENCE
        self._watch()

    def stop(self) -> None:
        self._watcher = None
        self._warn_unmatched()
        if self._warn_at < math.inf:
            self._warn_of_project()

    def after_fork(self) -> None:
        self._warn_at = math.inf
        self._watch()

    def _note_change(self) -> None:
        self._changed_at = time.monotonic()

    def _watch(self) -> None:
        self._watcher = me = object()
        self._engine.chores.add(self._tend(me))

    def _tend(self, me: object) -> Chore:
        """Catches what no import announces, such as a module that was loaded by hand."""

        def is_over() -> bool:
            return self._watcher is not me

        yield Wait(lambda: is_over() or self._registry.outposts)
        while not is_over():
            self._registry.tend_outposts()
            now = time.monotonic()
            if now > self._warn_at:
                self._warn_of_project()
            if now > self._changed_at + _LOOK_EVERY:
                self._warn_unmatched()
            yield Wait(is_over, now + _LOOK_EVERY)

    def _warn_of_project(self) -> None:
        self._warn_at, adoption = math.inf, self._adoption
        if adoption and adoption.project not in adoption.seen:
            seen = sorted(adoption.seen - {"hotplug"})
            others = f"it has made them for {', '.join(map(repr, seen))}" if seen else ""
            advice = did_you_mean(adoption.project, seen) or "; one made later is still adopted"
            log.warning(
                f"adopt: the program has made no pluggy manager for {adoption.project!r} so far; "
                f"{others or 'it has made none at all'}{advice}"
            )

    def _warn_unmatched(self) -> None:
        guests = [m for m in self._registry.sites.members if m.guest and isinstance(m, Generation)]
        known = status.adopted_hooks(self._registry) if guests else None
        for generation in guests if known else ():
            assert known and generation.guest and self._adoption
            for hook in set(status.unmatched_in(generation.guest.impls, known)) - generation.warned:
                generation.warned.add(hook)
                advice = did_you_mean(hook, known) or "; it is called once there is one"
                message = f"{self._adoption.project} has no hook named {hook!r}{advice}"
                problem = generation.guest.impls[hook][0].place.problem("mismatch", message)
                headline = f"{generation.label}: an implementation is unmatched"
                log.warning(reports.render(headline, problem))
