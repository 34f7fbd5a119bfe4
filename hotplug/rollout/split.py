"""The table that callers read during trials. It sends each call, or block, to one whole commit."""

from __future__ import annotations

import hashlib
import os
import random
from typing import Any, NamedTuple

from hotplug.hooks.dispatch.commit import Commit
from hotplug.hooks.dispatch.pinning import PinAwareTable, Pinnable, current_pin
from hotplug.rollout.trial import Trial

chance = random.Random()
"""This is not the module's own generator, whose sequence the program may have seeded."""
_draw = chance.random
os.register_at_fork(after_in_child=chance.seed)


class Side(NamedTuple):
    """The commit that has one candidate, and every other plugin as it serves."""

    trial: Trial
    commit: Commit


class TrialSplit:
    """The serving commit, and one beside it for each trial. No call meets two candidates."""

    __slots__ = ("_limit", "_pinned", "_serving", "_share", "_sides", "_table", "candidates")

    def __init__(
        self, registry: Pinnable, serving: Commit, sides: list[Side], share: float
    ) -> None:
        self.candidates = [side.commit.table[0] for side in sides]
        self._serving, self._table, self._sides = serving, serving.table, sides
        # However many candidates there are, the serving code keeps calls to compare with.
        self._limit = min(share * len(sides), max(share, 0.5))
        self._share = self._limit / len(sides)
        self._pinned = PinAwareTable(registry)

    def __getitem__(self, index: int) -> Any:
        if current_pin():
            return self._pinned[index]
        if (drawn := _draw()) < self._limit:
            trial, commit = self._sides[int(drawn / self._limit * len(self._sides))]
            if trial.admits():
                return commit.table[index]
        return self._table[index]

    def pin(self, key: bytes | None) -> Commit:
        if key is not None:
            return self._commit_for(key)
        if (drawn := _draw()) < self._limit:
            trial, commit = self._sides[int(drawn / self._limit * len(self._sides))]
            if trial.admits():
                return commit
        return self._serving

    def _commit_for(self, key: bytes) -> Commit:
        """A key draws for each trial apart, so another trial seldom moves it."""
        lowest, chosen = self._share, None
        for side in self._sides:
            side.trial.is_keyed = True
            if (drawn := _draw_for(key, side.trial.name)) < lowest:
                lowest, chosen = drawn, side
        return chosen.commit if chosen and chosen.trial.admits(is_keyed=True) else self._serving


def _draw_for(key: bytes, plugin: str) -> float:
    """Return a number from 0 to 1 that is the same in every process, as `hash` would not be."""
    digest = hashlib.blake2s(os.fsencode(plugin) + b"/" + key).digest()
    return int.from_bytes(digest[:6]) / 2**48
