"""What the host tracks of a generation between its commit and the end of its clean-ups."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterable

from hotplug.host.lifecycle.jobs import Job
from hotplug.loading.generation import Generation


class RunPhase(enum.IntEnum):
    """How far a generation's callbacks have come. Each phase follows the one before."""

    SERVING = enum.auto()
    LEAVING = enum.auto()
    """It has retired, and its jobs are told to stop."""
    RELEASED = enum.auto()
    """Its `while_live` generators have ended, so a successor's may begin."""
    CLEANED = enum.auto()


class GenerationRun:
    """The running jobs of one generation, and the others that it must wait for."""

    def __init__(self, generation: Generation, inherited: list[Job]) -> None:
        self.generation = generation
        self.phase = RunPhase.SERVING
        self.generators = inherited
        """These are its `while_live` generators that have begun."""
        self.inherited = len(inherited)
        """The parent of this process began this many of them."""
        self.is_beginning_generators = False
        self.jobs: list[Job] = []
        self.predecessors: list[GenerationRun] = []
        """These must end their generators before this one begins its own."""
        self.users: set[GenerationRun] = set()
        """These leaving generations import this one, so their calls may be in its code."""
        self.token: weakref.ref[object] | None = None

    @property
    def is_leaving(self) -> bool:
        return self.phase >= RunPhase.LEAVING

    @property
    def is_drained(self) -> bool:
        return self.token is None or self.token() is None


def have_reached(runs: list[GenerationRun], phase: RunPhase) -> bool:
    return all(run.phase >= phase for run in runs)


def imported_first(generations: Iterable[Generation]) -> list[Generation]:
    """Order generations by name, except that each comes after those that it imports or needs."""
    to_visit = sorted(generations, key=lambda generation: generation.name, reverse=True)
    by_name = {generation.name: generation for generation in to_visit}
    stack = [(generation, False) for generation in to_visit]
    seen: set[Generation] = set()
    ordered = []
    while stack:
        generation, is_ready = stack.pop()
        if is_ready:
            ordered.append(generation)
        elif generation not in seen:
            seen.add(generation)
            names = [*generation.imports, *generation.needs.plugins]
            stack.append((generation, True))
            stack += [(by_name[name], False) for name in reversed(names) if name in by_name]
    return ordered
