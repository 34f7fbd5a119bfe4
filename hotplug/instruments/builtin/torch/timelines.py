"""Reads the events that torch's profiler has recorded, and lays them out as stacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hotplug.instruments.profile.model import ROOT, Frame, Profile, Track


class TorchEvent(NamedTuple):
    """One operator, device kernel or mark in torch's record, with its times in seconds."""

    start: float
    end: float
    name: str
    thread: int
    """torch's own number for a thread, or a device's for a stream."""
    device: str = ""
    """The device's name, which is empty for the CPU."""
    id: int = 0
    """The operator's id. For work on a device, it is that of the operator that launched it."""
    forward_thread: int = 0


def read(results: Any, started: float, duration: float) -> list[TorchEvent]:
    """Return the CPU's events and then the devices', by time, each before those inside it."""
    origin, found = round(started * 1e9), []
    for raw in results.events():
        start, end = (raw.start_ns() - origin) / 1e9, (raw.end_ns() - origin) / 1e9
        if not start <= end <= duration:
            continue  # The event was still under way at the end.
        if raw.device_type().name == "CPU":
            where = raw.start_thread_id(), "", raw.correlation_id(), raw.fwd_thread_id()
            if raw.linked_correlation_id() == 0:  # Any other is a call of a device's driver.
                found.append(TorchEvent(start, end, raw.name(), *where))
        elif not raw.is_user_annotation():
            device = f"GPU {raw.device_index()}"
            where = raw.device_resource_id(), device, raw.linked_correlation_id(), 0
            found.append(TorchEvent(start, end, raw.name(), *where))
    return sorted(found, key=lambda event: (bool(event.device), event.start, -event.end))


class TimelineBuilder:
    """Adds events to a profile. Each gets the time that it spent outside those nested in it."""

    def __init__(self, profile: Profile, line_of: Callable[[TorchEvent], int]) -> None:
        self._profile, self._line_of = profile, line_of
        self._launchers: dict[int, int] = {}
        self._opened: list[tuple[float, int]] = []
        self._at = 0.0

    def add(self, track: Track, events: list[TorchEvent]) -> None:
        """Add the events of one thread or stream. Add a device's after those that launched them."""
        profile, opened, last_caller = self._profile, self._opened, ROOT
        self._at = 0.0
        for event in events:
            self._advance(track, event.start)
            if opened and not event.device:
                end, caller = min(event.end, opened[-1][0]), opened[-1][1]
            else:
                self._advance(track, math.inf)
                end, caller = event.end, self._caller_of(event)
                # Between two operators, the timeline stays in the functions that called both.
                between = _shared(profile, last_caller, caller)
                profile.place(track, between, self._at, event.start - self._at)
                self._at, last_caller = max(self._at, event.start), caller
            opened.append((end, profile.push(caller, Frame(event.name, kind="operator"))))
            if not event.device:
                self._launchers[event.id] = opened[-1][1]
        self._advance(track, math.inf)

    def _caller_of(self, event: TorchEvent) -> int:
        return self._launchers.get(event.id, ROOT) if event.device else self._line_of(event)

    def _advance(self, track: Track, until: float) -> None:
        while self._opened:
            end, stack = self._opened[-1]
            seconds = min(end, until) - self._at
            self._profile.count(track, stack, seconds)
            self._profile.place(track, stack, self._at, seconds)
            self._at += max(seconds, 0)
            if end > until:
                return
            self._opened.pop()


def _shared(profile: Profile, one: int, other: int) -> int:
    """Return the stack that two stacks begin with. A stack's number is above its caller's."""
    while one != other:
        one, other = profile.nodes[max(one, other)][0], min(one, other)
    return one
