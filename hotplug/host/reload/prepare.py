"""Prepare: runs the new generations of a change, with nothing yet visible to callers."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from hotplug.base import reports
from hotplug.base.exhaustion import RetryWhenFreed, is_shortage
from hotplug.extensions.adopt import warnings
from hotplug.hooks.model.impls import find_impls
from hotplug.hooks.model.provider import owner_of
from hotplug.host.reload import checks
from hotplug.host.state.host_state import Failure, HostState
from hotplug.loading.generation import Generation
from hotplug.loading.imports import prebind, resolve
from hotplug.loading.requirements import needs
from hotplug.sources.unit import Unit, same


class Restart(BaseException):
    """The change has been given up, or has run into another: it must begin again."""


class Preparation:
    """The `Scope` of the generations that one change loads. One thread drives it."""

    def __init__(self, state: HostState, seeds: set[str], forced: set[str]) -> None:
        self.state, self.prefix, self.units = state, state.prefix, state.units
        self.names: set[str] = set()
        """Every name that this change has claimed."""
        self.fresh: dict[str, Generation] = {}
        self.failures: dict[str, Failure] = {}
        self.relied_on: dict[str, Generation] = {}
        """The live generations that fresh ones import. They must still be live at the commit."""
        self.void = False
        self.interruptible = False
        """Whether Ctrl-C can arrive on this thread, and so must pass."""
        self.current: tuple[str, float] = ("", math.inf)
        """The unit that is being loaded, and since when."""
        self.in_the_way: set[str] = set()
        self._forced = forced
        self._first_hit: dict[int, str] = {}
        self._outdated: dict[str, bool] = {}
        self._todo: deque[str] = deque()
        self._unbound: deque[Generation] = deque()
        self._claim(state.affected(seeds))

    def run(self) -> None:
        while self._todo or self._unbound:
            if self._unbound:
                generation = self._unbound.popleft()
                self.attempt(generation, functools.partial(self._finish, generation))
            elif (name := self._todo.popleft()) not in self.fresh and self._must_load(name):
                self.provide(name)
        for name, generation in self.fresh.items():
            if generation.failure and name not in self.failures:
                self.blame(generation, generation.failure)

    def attempt(self, generation: Generation, step: Callable[[], None]) -> None:
        """Run plugin code under the clock. What it raises becomes the generation's fault."""
        self.current = (generation.name, time.monotonic())
        try:
            step()
        except BaseException as error:
            if self.interruptible and isinstance(error, KeyboardInterrupt):
                raise
            if self.void:  # nobody is waiting for the outcome, and the host may have stopped
                raise Restart from None
            generation.fail(error)
            self.blame(generation, error)
        finally:
            self.current = ("", math.inf)
        if self.void:
            raise Restart

    def blame(self, generation: Generation, error: BaseException) -> None:
        problem = reports.from_error(error)
        if early := needs.too_early(error):
            module = "the program" if early.module == "__main__" else early.module
            message = f"waiting for {module} to define {early.attribute!r}"
            problem = problem._replace(reason="requirement", message=message)
        problem = problem if problem.file else problem._replace(file=generation.unit.path)
        watches = watched(generation)
        if generation.is_plugin and isinstance(error, ImportError | AttributeError):
            # In an import cycle, it may be another plugin's way in that made a helper fail.
            watches |= {self._first_hit.setdefault(id(error), generation.name)} - {generation.name}
        retry = needs.retry_after(error)
        if is_shortage(error):
            record = self.state.records.get(generation.name)
            earlier = record and record.failure and record.failure.retry
            retry = RetryWhenFreed(generation.unit.sha256, earlier)
        self.failures[generation.name] = Failure(problem, watches, retry)

    def is_outdated(self, name: str) -> bool:
        """Whether the live generation differs from what a fresh start would load."""
        if name not in self._outdated:
            live = self.state.live(name)
            self._outdated[name] = live is None or any(map(self._has_moved, live.import_closure()))
        return self._outdated[name]

    def provide(self, name: str) -> Generation:
        with self.state.lock:
            if self.void:
                raise Restart
            if name in self.fresh:
                return self.fresh[name]
            live = self.state.live(name)
            if live and not self.is_outdated(name):
                return self.relied_on.setdefault(name, live)
            if name not in self.units:
                raise self.state.absent(name)
            if name not in self.names:
                self._claim(self.state.affected([name]) if live else {name})
            unit = checks.as_loadable(self.state, self.units[name])
            generation = self.fresh[name] = self.state.new_generation(unit, self)
            self._unbound.append(generation)
            return generation

    def admit(self, generation: Generation) -> None:
        checks.check(self.state, self.units, generation)
        for name in generation.needs.plugins:
            if name in self.names and self._must_load(name):
                needed = self.provide(name)
                if not needed.is_running(needed.root):
                    self._try_first(needed)
        absent = [name for name in generation.needs.plugins if not self._is_present(name)]
        if absent:
            raise needs.Unmet(checks.missing_plugins(self.state, generation, absent))
        prebind.bind_look_ups(generation, self.state.live(generation.name))

    def _try_first(self, generation: Generation) -> None:
        try:
            self._start(generation)
        except (Exception, SystemExit) as error:
            generation.fail(error)

    def _is_present(self, name: str) -> bool:
        if name in self.fresh and not self.fresh[name].failure:
            return self.fresh[name].is_plugin
        record = self.state.records.get(name)
        return bool(record and record.is_plugin and record.serving and name in self.units)

    def _claim(self, names: set[str]) -> None:
        new = names - self.names
        moved = {name for name in new if self.state.units.get(name) is not self.units.get(name)}
        if clash := moved | (new & self.state.claimed):
            self.in_the_way |= clash
            self.void = True
            raise Restart
        self.names |= new
        self.state.claimed |= new
        self._todo.extend(sorted(new))

    def _must_load(self, name: str) -> bool:
        return name in self.units and self.units[name].is_plugin and self.is_outdated(name)

    def _has_moved(self, live: Generation) -> bool:
        if live.name in self._forced or self.state.live(live.name) is not live:
            return True
        now = self.units.get(live.name)
        if not same(now and now._replace(fixed=live.unit.fixed or now.fixed), live.unit):
            return True
        if live.mismatch and not self.state.registry.check([live], [live]):
            return True  # the hook point that it did not fit has changed again
        retry_on: Iterable[tuple[str, Unit | None]] = list(live.retry_on.items())
        return any(not same(self.units.get(name), unit) for name, unit in retry_on) or any(
            self.state.live(name) for name in list(live.failed_imports)
        )

    def _start(self, generation: Generation) -> object:
        """Run a plugin's top-level code, and return the object that has its implementations."""
        if not generation.unit.entry:
            return generation.module(generation.root)
        generation.admit()
        module, _, attributes = generation.unit.entry.partition(":")
        found = resolve.import_module(generation, module)
        return functools.reduce(getattr, filter(None, attributes.split(".")), found)

    def _finish(self, generation: Generation) -> None:
        generation.admit()
        if generation.is_plugin:
            plugin = self._start(generation)
            is_borrowed = functools.partial(_is_borrowed, generation)
            generation.impls = find_impls(generation, plugin, is_borrowed)
            warnings.collect(self.state, generation, plugin, is_borrowed)
            checks.check_still_answers(self.state, generation)
        prebind.bind_imports(generation, self.state.live)


def watched(generation: Generation) -> frozenset[str]:
    """The names on which the outcome of a load depended."""
    names = set(generation.needs.plugins)
    for each in generation.import_closure():
        names.update(each.retry_on, [each.name])
    return frozenset(names - {generation.name})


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
