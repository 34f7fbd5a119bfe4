"""Says once, in the log and in the status, what holds a retired generation."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable
from operator import attrgetter

from hotplug.base import log
from hotplug.concurrency import locks, threads
from hotplug.loading.generation import Generation

Survivors = set[weakref.ref[Generation]]
_MAX_WAIT = 1.0
_TIMEOUT = 0.5
_QUICK_TIMEOUT = 0.1
"""The limit for generations that may be mere garbage, for which a search would find nothing."""
_ADVICE = (
    "if the plugin registered something there, such as a route, a signal receiver or a log "
    "handler, its old code still answers: add and remove that in a @while_live generator, "
    "and restart the program to be rid of the old one"
)


class HolderReporter:
    """Searches for the holders of generations that outlive their clean-ups, once for each.

    `_searching` lets one search run at a time, and only a search changes the private fields.
    """

    def __init__(self, collect: Callable[[Survivors], None]) -> None:
        self._collect = collect
        self.is_stopped = False
        """A search that outlasts its host logs nothing: the host's end changes what is held."""
        self._searching = locks.native_lock()
        self._searched: weakref.WeakSet[Generation] = weakref.WeakSet()
        self._logged: set[tuple[str, str]] = set()
        self._warnings: dict[weakref.ref[Generation], tuple[str, str]] = {}
        """For each generation that is still held: its holder without indexes, and the message."""

    def search(self, held: Survivors, untested: Survivors, wait: bool = False) -> None:
        """Search on a thread of its own, so that no reload waits for it.

        Those in `held` have survived a full collection. Those in `untested` may be garbage.
        """
        if not (self._unsearched(held) or self._unsearched(untested)):
            return
        with contextlib.suppress(RuntimeError):  # With no thread to spare, a later call searches.
            thread = threads.spawn("holders", lambda: self._report(held, untested))
            if wait:
                threads.join(thread, _MAX_WAIT)

    def _report(self, held: Survivors, untested: Survivors) -> None:
        try:
            with self._searching:
                lines = self._search(held, are_held=True) + self._search(untested, are_held=False)
        except Exception:
            log.internal_error("searching for what holds a retired generation")
            return
        for line in () if self.is_stopped else lines:
            log.warning(line, in_status=True)

    def _unsearched(self, survivors: Survivors) -> Survivors:
        return {each for each in survivors if each() and each() not in self._searched}

    def warnings(self) -> dict[str, list[str]]:
        """By the label of a plugin or helper, return one message for each of its holders."""
        first: dict[str, dict[str, str]] = {}
        for reference, (holder, message) in self._warnings.copy().items():
            if generation := reference():
                first.setdefault(generation.label, {}).setdefault(holder, message)
        return {label: list(messages.values()) for label, messages in first.items()}

    def _search(self, survivors: Survivors, are_held: bool) -> list[str]:
        """Return the lines to log. Every save leaks in the same way, so repeats are left out."""
        new = self._unsearched(survivors)
        if not new:
            return []
        from hotplug.host.holders.search import HolderSearch

        search = HolderSearch(new, _TIMEOUT if are_held else _QUICK_TIMEOUT)
        search.run()
        holders = dict(search.found)
        if are_held and search.timed_out:
            unexplained = search.missing - search.cached
            self._collect(unexplained)  # A thread may have held them just for a moment.
            holders |= dict.fromkeys(unexplained, "something that a short search did not find")
        lines = []
        for generation in sorted(filter(None, (each() for each in new)), key=attrgetter("number")):
            reference = weakref.ref(generation)
            if reference in holders:
                lines += self._record(generation, holders[reference])
            if are_held or reference not in search.missing:
                self._searched.add(generation)
        return lines

    def _record(self, generation: Generation, holder: str) -> list[str]:
        which = f"generation {generation.number}" if generation.has_been_live else "a failed load"
        subject = which if generation.is_plugin else f"{which} of {generation.label}"
        message = f"{subject} is still held by {holder}; {_ADVICE}"
        place = re.sub(r"\[.*?\]", "", holder)
        self._warnings[weakref.ref(generation, self._warnings.pop)] = (place, message)
        if (generation.label, place) in self._logged:
            return []
        self._logged.add((generation.label, place))
        return [f"{generation.label}: {which} is still held by {holder}; {_ADVICE}"]
