"""Prepare: runs the new generations of a reload, with nothing yet visible to callers."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Set

from hotplug.base import reports
from hotplug.base.exhaustion import RetryWhenFreed, has_descriptors, is_shortage
from hotplug.concurrency import threads
from hotplug.host.reload import checks, discover
from hotplug.host.reload.needs_graph import NeedsGraph
from hotplug.host.reload.outdated import OutdatedCheck
from hotplug.host.state.candidates import Candidate
from hotplug.host.state.host_state import Failure, HostState
from hotplug.loading import copies, resources
from hotplug.loading.generation import Generation
from hotplug.loading.imports import prebind
from hotplug.loading.requirements import needs
from hotplug.sources import resource_names
from hotplug.sources.unit import Unit, same

_NOTHING = ("", math.inf)


class Restart(BaseException):
    """The reload has been given up, or has run into another: it must begin again."""


class Preparation:
    """The generations that one reload loads, and their `Scope` until the commit.

    One thread drives it. While that thread is in plugin code, the loader may call `split`.
    """

    def __init__(
        self, state: HostState, forced: Set[str], is_abandoned: Callable[[], bool]
    ) -> None:
        self.state, self.prefix, self.units = state, state.prefix, state.units
        self.resources = state.resources
        self.names: set[str] = set()
        """The reload has claimed these names, so no other touches them."""
        self.fresh: dict[str, Generation] = {}
        self.failures: dict[str, Failure] = {}
        self.relied_on: dict[str, Generation] = {}
        """Fresh generations import these live ones, which must still be live at the commit."""
        self.renames: dict[str, str] = {}
        """This has the earlier name of each renamed one, which must still hold at the commit."""
        self.withdrawn: list[Generation] = []
        """These were on trial until the reload claimed their names, and have yet to clean up."""
        self.in_the_way: set[str] = set()
        """The reload needs these names and cannot have them now, so it must begin again."""
        self.interruptible = False
        """This says whether Ctrl-C can arrive on the driving thread, and so must pass."""
        self.current = _NOTHING
        """This is the unit whose code is running, and since when."""
        self._forced, self._is_abandoned = forced, is_abandoned
        self._outdated = OutdatedCheck(state, self.units, forced)
        self._needs = NeedsGraph(state, self.units)
        self._first_to_fail: dict[int, str] = {}
        self._requests: set[tuple[str, str]] = set()
        """Each pair is a unit whose code was running, and a unit that it asked for."""
        self._linked_to_all: str | None = None
        """This unit has a link to every claimed name. Links only grow, so that stays true."""
        self._unloaded: deque[str] = deque()
        self._unfinished: deque[Generation] = deque()

    @property
    def must_restart(self) -> bool:
        return bool(self.in_the_way) or self._is_abandoned()

    def claim(self, names: set[str]) -> None:
        """Take on these names, under the state's lock. Raises `Restart` if one is not to be had."""
        new = names - self.names
        moved = {name for name in new if self.state.units.get(name) is not self.units.get(name)}
        if clash := moved | (new & self.state.claimed):
            self.in_the_way |= clash
            raise Restart
        self.names |= new
        self.renames |= {name: old for name, old in self.state.former.items() if name in new}
        self.state.claimed |= new
        self._unloaded.extend(sorted(new))
        for candidate in self.state.candidates.watching(new):
            self._take_over(candidate)

    def _take_over(self, candidate: Candidate) -> None:
        """Use a promoted candidate's generations as they are. Any other's trial ends here."""
        self.claim(self.state.affected(candidate.names))
        if candidate not in self.state.candidates.current:
            return  # That claim has come here already.
        if candidate.is_settled and candidate.verdict == "promoted" and self._is_current(candidate):
            self.fresh |= {generation.name: generation for generation in candidate.joining}
            self.relied_on |= candidate.relied_on
        else:
            self.withdrawn += self.state.withdraw([candidate])

    def _is_current(self, candidate: Candidate) -> bool:
        return (
            self._forced.isdisjoint(candidate.watches)
            and all(same(self.units.get(name), unit) for name, unit in candidate.watches.items())
            and all(self.state.live(name) is live for name, live in candidate.relied_on.items())
        )

    def run(self) -> None:
        """Load every claimed plugin that is outdated, with all that it imports."""
        while self._unloaded or self._unfinished:
            if self._unfinished:
                generation = self._unfinished.popleft()
                self.attempt(generation, functools.partial(self._finish, generation))
            elif (name := self._unloaded.popleft()) not in self.fresh and self._must_load(name):
                self.provide(name)
        for name, generation in list(self.fresh.items()):
            if generation.failure is not None and name not in self.failures:
                self.attempt(generation, generation.admit)  # This raises the failure again.

    def attempt(self, generation: Generation, step: Callable[[], None]) -> None:
        """Run plugin code under the clock. What it raises becomes the generation's failure."""
        if self.fresh.get(generation.name) is not generation:
            return  # `split` has given it to another reload.
        self.current = (generation.name, time.monotonic())
        try:
            step()
        except BaseException as error:
            if self.interruptible and issubclass(type(error), KeyboardInterrupt):
                raise
            if self.must_restart:  # Nobody waits for the outcome, and the host may have stopped.
                raise Restart from None
            generation.fail(error)
            self.failures[generation.name] = self._failure(generation, error)
        finally:
            with self.state.lock:
                self.current = _NOTHING
        if self.must_restart:
            raise Restart

    def _failure(self, generation: Generation, error: BaseException) -> Failure:
        problem = reports.from_error(error)
        if early := needs.too_early(error):
            module = "the program" if early.module == "__main__" else early.module
            message = f"waiting for {module} to define {early.attribute!r}"
            problem = problem._replace(reason="requirement", message=message)
        problem = problem if problem.file else problem._replace(file=generation.unit.path)
        watches = watched(generation)
        if generation.is_plugin and issubclass(type(error), ImportError | AttributeError):
            # In an import cycle, it may be another plugin's way in that made a helper fail.
            first = self._first_to_fail.setdefault(id(error), generation.name)
            watches |= {first} - {generation.name}
        retry = needs.retry_after(error)
        if is_shortage(error):
            earlier = self.state.failures.get(generation.name)
            is_free = threads.can_start if type(error) is RuntimeError else has_descriptors
            retry = RetryWhenFreed(generation.unit.sha256, earlier and earlier.retry, is_free)
        return Failure(problem, watches, retry)

    def _must_load(self, name: str) -> bool:
        unit = self.units.get(name)
        return unit is not None and unit.is_plugin and self._outdated.is_outdated(name)

    def _finish(self, generation: Generation) -> None:
        generation.admit()
        if generation.is_plugin:
            discover.collect_answers(generation, discover.run_plugin(generation))
            checks.check_still_answers(self.state, generation)
        prebind.bind_imports(generation, self.state.live)
        resources.repeat_late_reads(generation, self.state.live(generation.name))
        copies.note(generation)
        copies.note_strays(generation)

    # Letting the others go on without a slow load.

    def unrelated_to_current(self) -> set[str]:
        """Return the claimed names that have no link to the running unit, direct or not."""
        if self.current[0] == self._linked_to_all:
            return set()
        self._linked_to_all = self.current[0]  # The caller splits off whatever is not linked.
        index, links = self.state.dependencies(), {name: set[str]() for name in self.names}
        pairs = [*self._requests, *self.renames.items(), *self.state.former.items()]
        pairs += [(name, other) for name in self.names for other in index.dependencies_of(name)]
        for name, generation in self.fresh.items():
            pairs += [(name, other) for other in (*generation.retry_on, *generation.needs.plugins)]
        for one, other in pairs:
            if one in links and other in links:
                links[one].add(other)
                links[other].add(one)
        related = [self.current[0]]
        for name in related:
            related += links.pop(name, ())
        return set(links)

    def split(self, names: set[str], other: Preparation) -> None:
        """Give these names, with what has been loaded of them, to a new preparation."""
        other.units, other.names, other._forced = self.units, names, self._forced
        other.renames = {name: self.renames.pop(name) for name in names & self.renames.keys()}
        other._outdated = OutdatedCheck(self.state, self.units, self._forced)
        other._needs = NeedsGraph(self.state, self.units)
        other.relied_on, other._requests = dict(self.relied_on), set(self._requests)
        self.names = self.names - names
        for name in [name for name in self.fresh if name in names]:
            other.fresh[name] = self.fresh.pop(name)
            other.fresh[name].scope = other
        for name in names.intersection(self.failures):
            other.failures[name] = self.failures.pop(name)
        other._unloaded.extend(name for name in self._unloaded if name in names)
        other._unfinished.extend(each for each in self._unfinished if each.name in names)
        self._unloaded = deque(name for name in self._unloaded if name not in names)

    # The methods of `Scope`.

    def follow(self, name: str, reader: Generation) -> Unit:
        unit = self.state.follow(name, reader)
        with self.state.lock:
            if self.must_restart:
                raise Restart
            if name not in self.units:
                self.units = {**self.units, name: unit}
                self._outdated.units = self._needs.units = self.units
            unit = self.units[name]
            if unit.problem or name.startswith(resource_names.SECRET):
                # It gets no generation. The claim makes a change to it wait for the commit.
                self._requests.add((self.current[0], name))
                self.claim(self.state.affected([name]) if self.state.live(name) else {name})
            return unit

    def provide(self, name: str) -> Generation:
        with self.state.lock:
            if self.must_restart:
                raise Restart
            self._requests.add((self.current[0], name))
            if name in self.fresh:
                return self.fresh[name]
            live = self.state.live(name)
            if live and not self._outdated.is_outdated(name):
                return self.relied_on.setdefault(name, live)
            if name not in self.units:
                raise self.state.absent(name)
            if name not in self.names:
                self.claim(self.state.affected([name]) if live else {name})
                return self.provide(name)  # The claim may have brought a promoted generation.
            unit = checks.as_loadable(self.state, self.units[name])
            generation = self.fresh[name] = self.state.new_generation(unit, self)
            self._unfinished.append(generation)
            return generation

    def admit(self, generation: Generation) -> None:
        checks.check(self.state, self._needs, generation)
        for name in [*self._needs.take_load_order(), *generation.needs.plugins]:
            if name != generation.name and name in self.names and self._must_load(name):
                self._load_needed(self.provide(name))
        if absent := [name for name in generation.needs.plugins if not self._is_present(name)]:
            raise needs.Unmet(checks.missing_plugins(self.state, generation, absent))
        resources.bind_declared(generation, self._needs.with_data(generation.unit))
        copies.note(generation, self.state.live(generation.name))
        prebind.bind_look_ups(generation, self.state.live(generation.name))

    def note_import(self, importer: Generation) -> None:
        """Do nothing: the commit indexes all of a generation's imports."""

    def note_late_read(self, reader: Generation, unit: Unit) -> None:
        """Do nothing: the commit remembers all of a plugin's source."""

    def _load_needed(self, generation: Generation) -> None:
        """Load a plugin on its own clock, or a long chain of needs would time out as one load."""
        if generation.is_running(generation.root):
            return
        (waiting, since), began = self.current, time.monotonic()
        self.current = (generation.name, began)
        try:
            discover.run_plugin(generation)
        except (Exception, SystemExit) as error:
            generation.fail(error)
        finally:
            with self.state.lock:
                self.current = (waiting, since + time.monotonic() - began)

    def _is_present(self, name: str) -> bool:
        if name in self.fresh and self.fresh[name].failure is None:
            return self.fresh[name].is_plugin
        record = self.state.records.get(name)
        return bool(record and record.is_plugin and record.serving and name in self.units)


def watched(generation: Generation) -> frozenset[str]:
    """Return the names on which the outcome of a load depended."""
    names = set(generation.needs.plugins)
    for each in generation.import_closure():
        names.update(each.retry_on, [each.name])
    return frozenset(names - {generation.name})
