"""The changes that have loaded and are on trial, and the interface of whatever judges them.

A candidate's generations answer some calls, while those that they would replace stay live. Every
trial ends in a reload of the candidate's names. After a promotion, that reload finds the
generations loaded already. After a rejection, its load is refused. Otherwise the source has
changed, and it loads the new.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any, Literal, Protocol

from hotplug.base.errors import Problem
from hotplug.loading import resources
from hotplug.loading.generation import Generation, Scope
from hotplug.sources.resources.source import Resources
from hotplug.sources.unit import Unit

Verdict = Literal["promoted", "outdated"] | Problem
"""A problem is a rejection. An outdated candidate no longer fits, and is loaded again."""


class Candidate:
    """Generations on trial together, such as a helper and its importers. It is their `Scope`."""

    def __init__(
        self,
        joining: list[Generation],
        leaving: list[Generation],
        host: Scope,
        units: Mapping[str, Unit],
    ) -> None:
        self.joining, self.leaving = joining, leaving
        self.plugins = sorted((each for each in joining if each.is_plugin), key=lambda g: g.name)
        self.names = {each.name for each in (*joining, *leaving)}
        self.relied_on: dict[str, Generation] = {}
        """It imports these live generations."""
        self.watches = {name: units.get(name) for name in self.names}
        """A reload of any of these names ends the trial. Each has its unit as it was."""
        self._watch_imports(units)
        self.own_digests = {each.name: each.unit.sha256 for each in joining}
        self.digests = self._imported_digests(units) | self.own_digests
        """A verdict holds for this source, so a fix to a helper or a setting gets a new trial."""
        self.is_settled = False
        """Whether the loader has acted on the verdict."""
        self.is_replaying = False
        """While it is being given historic calls, a promotion must wait, or would repeat them."""
        self._host, self._own = host, {each.name: each for each in joining}
        self._verdicts: list[Verdict] = []

    def _watch_imports(self, units: Mapping[str, Unit]) -> None:
        """A call may import more, with no lock, so the dicts are replaced and never edited."""
        reached = {each for plugin in self.joining for each in plugin.import_closure()}
        self.relied_on = {each.name: each for each in reached if not each.is_pending}
        asked = (name for each in self.joining for name in (*each.retry_on, *each.needs.plugins))
        self.watches = {name: units.get(name) for name in (*self.relied_on, *asked)} | self.watches

    def _imported_digests(self, units: Mapping[str, Unit]) -> dict[str, str]:
        """Files that only calls read are left out, as another process may have had no calls."""
        readers = (*self.joining, *self.relied_on.values())
        late = {name for each in readers if each.reads for name in tuple(each.reads.late_names)}
        return {name: units[name].sha256 for name in self.relied_on.keys() & units.keys() - late}

    def begin(self) -> None:
        serving = {each.name: each for each in self.leaving}
        looks_up = any(each.mentions("import_module") for each in self.joining)
        for generation in self.joining:
            generation.begin_trial(self, serving.get(generation.name), looks_up)

    @property
    def verdict(self) -> Verdict | None:
        return self._verdicts[0] if self._verdicts else None

    def decide(self, verdict: Verdict) -> None:
        """Give the verdict, unless there is one. Any thread may, and must then wake the loader."""
        self._verdicts.append(verdict)

    @property
    def prefix(self) -> str:
        return self._host.prefix

    @property
    def units(self) -> Mapping[str, Unit]:
        return self._host.units

    @property
    def resources(self) -> Resources:
        return self._host.resources

    def follow(self, name: str, reader: Generation) -> Unit:
        return self._host.follow(name, reader)

    def provide(self, name: str) -> Generation:
        return self._own.get(name) or self._host.provide(name)

    def admit(self, generation: Generation) -> None:
        self._host.admit(generation)

    def note_import(self, importer: Generation) -> None:
        if not self.watches.keys() >= {*importer.imports, *importer.retry_on}:
            self._watch_imports(self.units)

    def note_late_read(self, reader: Generation, unit: Unit) -> None:
        """Do nothing: the commit puts all that a generation has read in its history."""


class TrialPolicy(Protocol):
    """Chooses and runs the trials. Its methods, except the reports, run under the state's lock."""

    def is_exempt(self, candidate: Candidate) -> bool:
        """Whether a change goes live at once."""

    def approve(self, digests: dict[str, str]) -> None:
        """Exempt the source that has these digests."""

    def follow(self, candidates: list[Candidate]) -> None:
        """Have these candidates answer calls from now on, and no others."""

    def announce(self, candidate: Candidate) -> str:
        """Return what the log says of each plugin when its trial begins."""

    def on_verdict(self, candidate: Candidate) -> None:
        """Hear that the loader has taken up a verdict."""

    def report(self, candidate: Candidate) -> dict[str, Any] | None:
        """Return the counts for `PluginStatus.trial`."""

    def report_differences(self, candidate: Candidate) -> list[dict[str, str]]:
        """Return the first calls of a shadow trial in which the two sides disagreed."""


class Candidates:
    """The candidates of one host. It is edited under the state's lock, and read without it."""

    def __init__(self) -> None:
        self.policy: TrialPolicy | None = None
        """Without one, every change goes live at once."""
        self.current: list[Candidate] = []
        """The list is replaced, never edited."""
        self.postponed: Mapping[str, str] = {}
        """By plugin, the digests that the start has left for a trial, hook points or not."""

    def of(self, name: str) -> Candidate | None:
        """Return the candidate that has a new generation of this name."""
        return next((each for each in self.current if name in each.own_digests), None)

    def watching(self, names: Set[str]) -> list[Candidate]:
        return [each for each in self.current if not names.isdisjoint(each.watches)]

    def generations(self) -> list[Generation]:
        return [generation for each in self.current for generation in each.joining]

    def report(self, plugin: str) -> dict[str, Any] | None:
        """Return a plugin's `PluginStatus.trial`."""
        if not (self.policy and (candidate := self.of(plugin))):
            return None
        report = self.policy.report(candidate)
        return report and {"sha256": resources.shown_digest(candidate.provide(plugin))} | report

    def replace(self, ended: Iterable[Candidate], begun: Iterable[Candidate] = ()) -> None:
        """End some trials and begin others. The caller retires any generation that is left over."""
        gone = set(ended)
        for candidate in (begun := list(begun)):
            candidate.begin()
        if self.policy and (gone or begun):
            self.current = [*(each for each in self.current if each not in gone), *begun]
            self.policy.follow(self.current)
