"""The instrument `profile`: samples the stack of every thread."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Set
from itertools import repeat
from operator import and_, attrgetter

from hotplug.base.errors import UsageError
from hotplug.base.text import counted, some
from hotplug.concurrency import locks, threads
from hotplug.instruments.builtin.sampler.pacing import Pacer
from hotplug.instruments.builtin.sampler.sample import Sample, ThreadState, while_quiet
from hotplug.instruments.interface import Instrument, Session
from hotplug.instruments.options import check_flags, check_number
from hotplug.instruments.profile.model import MAX_STACKS, ROOT, Profile
from hotplug.instruments.stack.idle import cpu_time, waits_for_cpu, waits_for_work
from hotplug.instruments.stack.snapshot import Snapshot
from hotplug.instruments.stack.stop_the_world import Step, in_turn, native_ids
from hotplug.instruments.stack.symbolize import Symbolizer

MAX_RATE = 2000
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


class Sampler(Instrument):
    """rate: samples a second. mode: "wall" or "cpu". idle: keep threads with nothing to do."""

    def __init__(self, rate: float = 100, mode: str = "wall", idle: bool = False) -> None:
        check_number("rate", rate, 1, MAX_RATE)
        check_flags(idle=idle)
        if mode not in ("wall", "cpu"):
            raise UsageError(f"mode must be 'wall' or 'cpu', not {mode!r}")
        self._rate, self._keeps_idle = rate, idle
        self._profile = Profile(mode)
        self._symbolizer = Symbolizer(self._profile)
        self._threads: dict[int, ThreadState] = {}
        self._waits: dict[int, bool] = {}
        self._pacer: Pacer | None = None
        self._began = self._last = 0.0

    def start(self, session: Session) -> None:
        self._session, self._pacer = session, Pacer(self._rate)
        self.interval = self._pacer.pause()
        self._follow_threads(Snapshot.now().positions.keys(), threads.known(), 0.0)
        self._profile.started = time.time()
        self._began = self._last = time.perf_counter()

    def tick(self) -> None:
        self.sample(within=self._session.deadline - time.monotonic())

    def sample(self, within: float) -> None:
        """Take the next sample, and perhaps some more in the next `within` seconds."""
        pacer, since = self._pacer, self._last
        assert pacer is not None
        if self._profile.mode == "cpu":
            samples, running = self._catch(pacer)
        else:
            awake = sum(t.used != 0 for t in self._threads.values() if not t.is_skipped)
            samples, running = (
                self._take_samples(pacer.until_samples(within if awake < 2 else 0)),
                set(),
            )
        pacer.after_snapshot()
        for sample in samples:
            self._record(sample, running, is_latest=sample is samples[-1])
        elapsed, known = self._last - since, [t for t in self._threads.values() if not t.is_skipped]
        uses = [elapsed * (not t.is_waiting) if t.used is None else t.used for t in known]
        pacer.after_samples(len(samples), _is_contended(uses, elapsed))
        self.interval = pacer.pause()

    def _record(self, sample: Sample, running: set[ThreadState], is_latest: bool) -> None:
        elapsed = sample.time - self._last
        self._follow_threads(sample.snapshot.positions.keys(), sample.listed, elapsed)
        for ident, thread in self._threads.items():
            if thread.is_skipped:
                thread.position = sample.snapshot.positions[ident]
                continue
            if is_latest:
                thread.read_clock()
            self._observe(thread, ident, sample.snapshot)
            if self._profile.mode == "cpu" and thread.used is not None:
                self._charge_cpu(thread, thread.used, thread in running, elapsed)
            elif not thread.is_waiting or self._shows_waiting(thread):
                self._charge(thread, thread.stack, elapsed, elapsed)
        self._last = sample.time
        self._profile.samples += 1

    def stop(self) -> None:
        self._profile.duration = time.perf_counter() - self._began
        if self._pacer:
            self._pacer.close()

    def result(self) -> Profile:
        profile = self._profile
        for thread in self._threads.values():
            self._settle(thread)
        self._symbolizer.gather_sources()
        if profile.mode == "wall" and not self._keeps_idle:
            self._drop_idle_threads()
        if profile.mode == "cpu" and cpu_time(threading.get_native_id()) is None:
            profile.note("this system has no CPU clock for other threads: sleeps count as work")
        profile.tracks = [track for track in profile.tracks if track.totals]
        return profile

    def _follow_threads(
        self, idents: Set[int], active: dict[int, threading.Thread], elapsed: float
    ) -> None:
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
            self._threads[ident] = ThreadState(ident, name, native_id, elapsed)

    def _catch(self, pacer: Pacer) -> tuple[list[Sample], set[ThreadState]]:
        """Wait for one sample, and find the threads that are on a CPU in it."""
        if not (samples := self._take_samples(pacer.until_samples(0))):
            return [], set()
        # A C call that kept us waiting for the GIL has just ended, and a probe would miss it.
        late, clocks = min(pacer.lateness(samples[0].time), _LONG_CALL), samples[0].clocks
        running = {t for t in clocks if late and clocks[t] - (t.clock or 0.0) > late / 2}
        if clocks and not running and (probed := self._take_samples([pacer.sleep(_PROBE)])):
            samples, before, clocks = probed, clocks, probed[0].clocks
            running = {t for t in clocks if clocks[t] - before.get(t, math.inf) > _PROBE / 2}
        return samples, _still_running({thread: clocks[thread] for thread in running})

    def _take_samples(self, waits: list[Step]) -> list[Sample]:
        """One after each wait, until the session ends or what the threads do has changed."""
        known = self._threads.values()
        resting = {t.position for t in known if t.is_skipped or t.still > _RESTING}
        watched = [t for t in known if t.clock is not None and self._profile.mode == "cpu"]
        samples = [Sample(watched) for _ in waits]
        moments = zip(waits, (sample.steps(resting) for sample in samples), strict=True)
        sleepers = [t for t in known if t.used == 0 and not t.is_skipped] if waits[1:] else []
        is_active = map(attrgetter("active"), repeat(self._session))
        with contextlib.suppress(OSError):  # from the clock of a thread that has ended
            in_turn(moments, map(and_, while_quiet(sleepers, samples, len(known)), is_active))
        return list(filter(None, samples))

    def _observe(self, thread: ThreadState, ident: int, snapshot: Snapshot) -> None:
        """Bring a thread's stack up to date."""
        position = snapshot.positions[ident]
        if thread.needs_walk(position) and (raw_frames := snapshot.stack(ident)):
            frames, thread.is_purposeful = self._symbolizer.read(raw_frames)
            thread.is_ours = any(code is threads.FIRST_CODE for _, code, *_ in raw_frames[-4:])
            if thread.is_ours and not any(each.plugin for each in frames):
                frames = []
            thread.position, thread.stack = position, self._symbolizer.stack(frames)
            if thread.stack not in self._waits and len(self._waits) <= MAX_STACKS:
                self._waits[thread.stack] = waits_for_work(frames)
            is_in_event = raw_frames[0][1] is locks.Flag.wait.__code__  # as a job's `stop.wait()`
            thread.is_waiting = is_in_event or self._waits.get(thread.stack, False)

    def _shows_waiting(self, thread: ThreadState) -> bool:
        return self._profile.mode == "wall" and (self._keeps_idle or thread.is_purposeful)

    def _charge_cpu(
        self, thread: ThreadState, used: float, is_running: bool, elapsed: float
    ) -> None:
        """CPU time waits for a sample that finds the thread running, and not asleep after it."""
        thread.owed += used
        if is_running:
            self._charge(thread, thread.stack, thread.owed, elapsed)
            thread.owed, thread.last_running = 0.0, thread.stack

    def _settle(self, thread: ThreadState) -> None:
        if self._profile.mode == "cpu" and thread.track:
            self._profile.count(thread.track, thread.last_running, thread.owed)

    def _charge(self, thread: ThreadState, stack: int, seconds: float, elapsed: float) -> None:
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

    def _is_idle(self, thread: ThreadState) -> bool:
        if thread.is_purposeful or thread.stack == ROOT or thread.clock is None:
            return False
        if thread.track is None or thread.track.id == 0 or thread.seen < self._profile.samples / 2:
            return False
        sleeps = "sleep(" in self._profile.text(self._profile.frames_of(thread.stack)[-1])
        return thread.woke <= (thread.seen * _DOZING if sleeps else 0)


def _is_contended(uses: list[float], elapsed: float) -> bool:
    whole = sum(uses)
    return whole > elapsed * _BUSY and whole - max(uses) > whole * _BUSY


def _still_running(clocks: dict[ThreadState, float]) -> set[ThreadState]:
    """Not those that had just fallen asleep, which is when a busy system lets the sampler run."""
    if clocks:
        threads.sleep(_PROBE)
    # In this order, so that a thread cannot run and fall asleep between the two questions.
    return {
        t for t in clocks if waits_for_cpu(t.native_id) or (cpu_time(t.native_id) or 0) > clocks[t]
    }
