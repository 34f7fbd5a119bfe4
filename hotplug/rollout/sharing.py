"""Makes one process's verdict hold in all the processes of its program.

Each process counts its own calls. The first to reach a verdict tells all the others. One that was
starting or stopped at that moment has missed it, so during a trial each also asks the oldest other
process now and then. A rejection beats a promotion that was reached at the same time.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from hotplug.base import log, reports
from hotplug.host.engine import Engine
from hotplug.host.state.overrides import Rejection
from hotplug.rollout.exemptions import Exemptions
from hotplug.rollout.trial import Trial

Json = dict[str, Any]


class Peers(Protocol):
    """The other processes of the program."""

    def exist(self) -> bool: ...

    def ask(self, op: str, args: Json, everyone: bool) -> list[Any]:
        """Send a request to all of them or to the oldest, and return the answers. It blocks."""


class NoPeers:
    """Stands for the peers of a host that cannot reach any."""

    def exist(self) -> bool:
        return False

    def ask(self, op: str, args: Json, everyone: bool) -> list[Any]:
        return []


class Sharing:
    """Both ends of those messages. Its methods run on pool and control threads."""

    def __init__(self, engine: Engine, exemptions: Exemptions) -> None:
        self.peers: Peers = NoPeers()
        self.trials: list[Trial] = []
        self._engine, self._state, self._exemptions = engine, engine.state, exemptions
        self._heard: set[Trial] = set()

    def follow(self, trials: list[Trial]) -> None:
        self.trials, self._heard = trials, self._heard.intersection(trials)

    # Telling.

    def tell(self, trial: Trial) -> None:
        """Pass on a verdict that was reached here. This returns at once."""
        if trial in self._heard or trial.candidate.verdict == "outdated":
            return
        digests = trial.candidate.digests
        message: Json = {"rejections": self._rejections(digests)}
        if trial.candidate.verdict == "promoted":
            message = {"promoted": digests, "began": trial.began, "because": trial.promoted_because}
        self._engine.runtime.pool.submit(lambda: self._tell_all(message), urgent=True)

    def _tell_all(self, message: Json) -> None:
        self.peers.ask("verdict", message, everyone=True)

    def hear(self, message: Mapping[str, Any]) -> None:
        """Take another process's verdict. Raises `LookupError`, `TypeError` or `ValueError`."""
        rejections = list(map(Rejection.from_json, message.get("rejections", ())))
        retried_at = self._state.overrides.retried_at
        if rejections := [it for it in rejections if it.time > retried_at.get(it.plugin, 0)]:
            self._reject(rejections)
        elif digests := dict(message.get("promoted") or {}):
            because = f"{message.get('because', 'after its trial')}, in another process"
            self._promote(digests, float(message.get("began", 0)), because)
        self._engine.runtime.wake()

    def _reject(self, rejections: list[Rejection]) -> None:
        state, (first, *_) = self._state, rejections
        for trial in self._trials_of(first.digests):
            self._heard.add(trial)
            trial.decide("outdated")  # Its next load meets the rejection.
        with state.lock:
            new = [
                it for it in rejections if not state.overrides.rejection_of(it.plugin, state.units)
            ]
            for rejection in new:
                state.overrides.reject(rejection)
            names = {
                it.plugin for it in new if state.overrides.rejection_of(it.plugin, state.units)
            }
            serving = self._serves(first.digests)
            live = [plugin for name in names if serving and (plugin := state.live(name))]
            self._engine.runtime.queue.add(names)
        if live and not self._engine.runtime.declarations.fall_back(list(live)):
            headline = (
                f"{first.plugin}: another process has rejected the source that serves here, and "
                "this one has no earlier source to go back to; restore the file, or run "
                f"`hotplug disable {first.plugin}`"
            )
            log.error(reports.render(headline, first.problem))

    def _promote(self, digests: dict[str, str], began: float, because: str) -> None:
        state = self._state
        with state.lock:
            rejections = filter(
                None, (state.overrides.rejection_of(n, state.units) for n in digests)
            )
            if earlier := [each for each in rejections if each.digests.items() <= digests.items()]:
                if any(each.time > began for each in earlier):
                    return
                freed = state.overrides.forget_rejections(earlier[0].plugin, state.units)
                self._engine.runtime.queue.add(freed)
            self._exemptions.approve(digests)
            for trial in self._trials_of(digests):
                if trial.candidate.digests.items() <= digests.items():
                    self._heard.add(trial)
                    trial.promote(because)

    # Asking.

    def consult(self, trial: Trial, everyone: bool) -> list[Json]:
        """Ask for the others' opinions of a candidate, and follow any verdict among them."""
        opinions = self.peers.ask("opinion", {"digests": trial.candidate.digests}, everyone)
        for opinion in sorted(opinions, key=lambda each: not each["rejections"]):
            self.hear(opinion)
        return opinions

    def opinion(self, digests: dict[str, str]) -> Json:
        trials = self._trials_of(digests)
        is_promoted = self._exemptions.is_approved(digests) and self._serves(digests)
        return {
            "rejections": self._rejections(digests),
            "promoted": digests if is_promoted else None,
            "calls": sum(trial.report()["calls"] for trial in trials),
            "is_in_doubt": any(trial.is_in_doubt() for trial in trials),
        }

    def _trials_of(self, digests: Mapping[str, str]) -> list[Trial]:
        """Return the trials that have any of this source, and no other source under its names."""
        return [
            trial
            for trial in self.trials
            if not trial.candidate.own_digests.keys().isdisjoint(digests)
            and all(digests.get(name, it) == it for name, it in trial.candidate.digests.items())
        ]

    def _rejections(self, digests: Mapping[str, str]) -> list[Json]:
        return [
            each.as_json() for each in self._state.overrides.rejections if each.digests == digests
        ]

    def _serves(self, digests: Mapping[str, str]) -> bool:
        live = {name: self._state.live(name) for name in digests}
        return all(each and each.unit.sha256 == digests[name] for name, each in live.items())
