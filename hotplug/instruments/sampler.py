"""The instrument `profile`: samples the stack of every thread."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Set
from itertools import chain

from hotplug.base import threads
from hotplug.base.problems import UsageError
from hotplug.base.words import counted, some
from hotplug.instruments.checks import check_flags, check_number
from hotplug.instruments.idling import cpu_clock, cpu_time, waits_for_cpu, waits_for_work
from hotplug.instruments.interface import Instrument, Session
from hotplug.instruments.levels import Position, Snapshot
from hotplug.instruments.pacing import Pacer
from hotplug.instruments.profiles import MOST_STACKS, ROOT, Profile, Track
from hotplug.instruments.standstill import Step, call, native_ids
from hotplug.instruments.walking import Walker

MOST_RATE = 2000
_PROBE = 100e-6
"""How long the threads run between two readings of their clocks, to show which are on a CPU."""
_LONG_CALL = 0.005
"""Lateness beyond this may be the wait of a busy system for a CPU, and so is not counted."""
_BUSY = 0.1
"""The least share of a CPU, and of that outside the busiest thread, that is contention."""
_DOZING = 0.03
"""A sleeping thread is idle if it wakes between fewer than this share of the samples."""
_RESTING = 20
"""A thread that has not moved in this many samples is not walked again until it does."""
PLUGIN_THREADS = ("hotplug-worker", "hotplug-background", "hotplug-shutdown")


class _Thread:
    """What the sampler remembers of one thread."""

    def __init__(self, ident: int, name: str, native_id: int | None, age: float) -> None:
        self.name, self.native_id = name, native_id
        self.is_ours = False
        """The bottom of its stack decides, since gevent hides the names."""
        self.has_ended = False
        self.clock = cpu_time(self.native_id)
        self.track: Track | None = None
        self.position: Position = (ident, 0, 0)
        self.stack = self.last_running = ROOT
        self.is_waiting = self.is_purposeful = False
        self.owed = min(self.clock or 0.0, age)
        """CPU time that no stack has been charged with yet."""
        self.seen = self.woke = self.still = 0

    @property
    def is_skipped(self) -> bool:
        return self.name.startswith("hotplug-") and not self.name.startswith(PLUGIN_THREADS)


class Sampler(Instrument):
    """rate: samples a second. mode: "wall" or "cpu". idle: keep threads with nothing to do."""

    def __init__(self, rate: float = 100, mode: str = "wall", idle: bool = False) -> None:
        check_number("rate", rate, 1, MOST_RATE)
        check_flags(idle=idle)
        if mode not in ("wall", "cpu"):
            raise UsageError(f"mode must be 'wall' or 'cpu', not {mode!r}")
        self._rate, self._keeps_idle = rate, idle
        self._profile = Profile(mode)
        self._walker = Walker(self._profile)
        self._threads: dict[int, _Thread] = {}
        self._waits: dict[int, bool] = {}
        self._pacer: Pacer | None = None
        self._began = self._last = 0.0

    def start(self, session: Session) -> None:
        self._pacer = Pacer(self._rate)
        self.interval = self._pacer.pause()
        self._follow_threads(Snapshot().positions.keys(), 0.0)
        self._profile.started = time.time()
        self._began = self._last = time.perf_counter()

    def tick(self) -> None:
        assert self._pacer is not None
        snapshot, now, running = self._catch(self._pacer)
        self._pacer.after_snapshot()
        elapsed, uses = now - self._last, [0.0]
        self._follow_threads(snapshot.positions.keys(), elapsed)
        for ident, thread in self._threads.items():
            if thread.is_skipped:
                thread.position = snapshot.positions[ident]
            else:
                used = self._observe(thread, ident, snapshot)
                uses.append(elapsed * (not thread.is_waiting) if used is None else used)
                if self._profile.mode == "cpu" and used is not None:
                    self._charge_cpu(thread, used, thread in running, elapsed)
                elif not thread.is_waiting or self._shows_waiting(thread):
                    self._charge(thread, thread.stack, elapsed, elapsed)
        self._last = now
        self._profile.samples += 1
        whole = sum(uses)
        self._pacer.after_sample(whole > elapsed * _BUSY and whole - max(uses) > whole * _BUSY)
        self.interval = self._pacer.pause()

    def stop(self) -> None:
        self._profile.duration = time.perf_counter() - self._began
        if self._pacer:
            self._pacer.close()

    def result(self) -> Profile:
        profile = self._profile
        for thread in self._threads.values():
            self._settle(thread)
        self._walker.gather_sources()
        if profile.mode == "wall" and not self._keeps_idle:
            self._drop_idle_threads()
        if profile.mode == "cpu" and cpu_time(threading.get_native_id()) is None:
            profile.note("this system has no CPU clock for other threads: sleeps count as work")
        profile.tracks = [track for track in profile.tracks if track.totals]
        return profile

    def _follow_threads(self, idents: Set[int], elapsed: float) -> None:
        # Not `threading.enumerate`, whose lock a thread that we have interrupted may hold.
        active: dict[int, threading.Thread] = threading._active  # type: ignore[attr-defined]
        for ident, known in list(self._threads.items()):
            thread = active.get(ident)
            is_replaced = known.has_ended or (thread and thread.native_id != known.native_id)
            if is_replaced or ident not in idents:
                self._settle(self._threads.pop(ident))
            elif thread:
                known.name = thread.name
        new = {ident: active.get(ident) for ident in idents - self._threads.keys()}
        unlisted = {} if all(new.values()) else native_ids()
        for ident, thread in new.items():
            name = thread.name if thread else f"thread {ident}"
            native_id = thread.native_id if thread else unlisted.get(ident)
            self._threads[ident] = _Thread(ident, name, native_id, elapsed)

    def _catch(self, pacer: Pacer) -> tuple[Snapshot, float, set[_Thread]]:
        """Wait for the next sample. In CPU mode, also find the threads that are on a CPU."""
        snapshot, now, clocks = self._look(pacer.until_sample())
        # A C call that kept us waiting for the GIL has just ended, and a probe would miss it.
        late = min(pacer.lateness(now), _LONG_CALL)
        running = {t for t in clocks if late and clocks[t] - (t.clock or 0.0) > late / 2}
        if clocks and not running:
            before = clocks
            snapshot, now, clocks = self._look(pacer.sleep(_PROBE))
            running = {t for t in clocks if clocks[t] - before.get(t, math.inf) > _PROBE / 2}
        return snapshot, now, _still_running({thread: clocks[thread] for thread in running})

    def _look(self, wait: Step) -> tuple[Snapshot, float, dict[_Thread, float]]:
        """The stacks, the time and, in CPU mode, the threads' clocks: all of one moment."""
        known = self._threads.values()
        resting = {t.position for t in known if t.is_skipped or t.still > _RESTING}
        watched = [t for t in known if t.clock is not None and self._profile.mode == "cpu"]
        readings: list[float] = []
        reading = (
            call(time.perf_counter),
            *(call(time.clock_gettime, cpu_clock(t.native_id)) for t in watched),
        )
        snapshot = Snapshot(resting, wait, map(readings.append, chain(*reading)))
        return snapshot, readings[0], dict(zip(watched, readings[1:], strict=False))

    def _observe(self, thread: _Thread, ident: int, snapshot: Snapshot) -> float | None:
        """Bring a thread's stack up to date, and return the CPU time that it has used since."""
        before, thread.clock = thread.clock, cpu_time(thread.native_id)
        used = None if before is None or thread.clock is None else thread.clock - before
        thread.has_ended = before is not None and thread.clock is None
        position = snapshot.positions[ident]
        has_moved = used != 0 or position != thread.position
        thread.woke += thread.seen > 0 and (bool(used) or position != thread.position)
        thread.seen += 1
        thread.still = 0 if has_moved else thread.still + 1
        # One that woke from rest, and is back at the same position, is walked in the next sample.
        if (has_moved or thread.still == 1) and (levels := snapshot.stack(ident)):
            frames, thread.is_purposeful = self._walker.read(levels)
            thread.is_ours = any(
                code.co_filename == threads.__file__ for _, code, *_ in levels[-4:]
            )
            if thread.is_ours and not any(each.plugin for each in frames):
                frames = []
            thread.position, thread.stack = position, self._walker.stack(frames)
            if thread.stack not in self._waits and len(self._waits) <= MOST_STACKS:
                self._waits[thread.stack] = waits_for_work(frames)
            thread.is_waiting = self._waits.get(thread.stack, False)
        return used

    def _shows_waiting(self, thread: _Thread) -> bool:
        return self._profile.mode == "wall" and (self._keeps_idle or thread.is_purposeful)

    def _charge_cpu(self, thread: _Thread, used: float, is_running: bool, elapsed: float) -> None:
        """CPU time waits for a sample that finds the thread running, and not asleep after it."""
        thread.owed += used
        if is_running:
            self._charge(thread, thread.stack, thread.owed, elapsed)
            thread.owed, thread.last_running = 0.0, thread.stack

    def _settle(self, thread: _Thread) -> None:
        if self._profile.mode == "cpu" and thread.track:
            self._profile.count(thread.track, thread.last_running, thread.owed)

    def _charge(self, thread: _Thread, stack: int, seconds: float, elapsed: float) -> None:
        if stack != ROOT:
            thread.track = thread.track or self._profile.track(thread.native_id or 0, thread.name)
            self._profile.count(thread.track, stack, seconds)
            self._profile.place(thread.track, stack, self._last - self._began, elapsed)

    def _drop_idle_threads(self) -> None:
        """Unless that would leave nothing: then where they wait is the answer."""
        profile = self._profile
        idle = [t.track for t in self._threads.values() if t.track and self._is_idle(t)]
        working = [track for track in profile.tracks if all(track is not each for each in idle)]
        programs = [t for t in self._threads.values() if not (t.is_ours or t.is_skipped)]
        waiting = [thread.name for thread in programs if not thread.track]
        if working:
            profile.tracks = working
            waiting += [track.name for track in idle]
        if waiting:
            count, names = counted(len(waiting), "idle thread"), some(sorted(waiting), 4)
            profile.note(f"left out {count} ({names}); --set idle=true keeps them")

    def _is_idle(self, thread: _Thread) -> bool:
        if thread.is_purposeful or thread.stack == ROOT or thread.clock is None:
            return False
        if thread.track is None or thread.track.id == 0 or thread.seen < self._profile.samples / 2:
            return False
        sleeps = "sleep(" in self._profile.text(self._profile.frames_of(thread.stack)[-1])
        return thread.woke <= (thread.seen * _DOZING if sleeps else 0)


def _still_running(clocks: dict[_Thread, float]) -> set[_Thread]:
    """Not those that had just fallen asleep, which is when a busy system lets the sampler run."""
    if clocks:
        threads.sleep(_PROBE)
    # In this order, so that a thread cannot run and fall asleep between the two questions.
    return {
        t for t in clocks if waits_for_cpu(t.native_id) or (cpu_time(t.native_id) or 0) > clocks[t]
    }
