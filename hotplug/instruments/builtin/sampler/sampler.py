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
from hotplug.concurrency.thread_activity import cpu_time
from hotplug.instruments.builtin.sampler.pacing import MAX_RATE, Pacer
from hotplug.instruments.builtin.sampler.sample import (
    Sample,
    ThreadState,
    plan_reading,
    while_quiet,
)
from hotplug.instruments.interface import Instrument, Session
from hotplug.instruments.options import check_flags, check_number
from hotplug.instruments.profile.model import MAX_STACKS, ROOT, Profile
from hotplug.instruments.stack.idle import is_idle_loop, waits_for_cpu, waits_for_work
from hotplug.instruments.stack.snapshot import MAX_STACKS_AT_ONCE, Snapshot
from hotplug.instruments.stack.stop_the_world import Step, in_turn, native_ids
from hotplug.instruments.stack.symbolize import Symbolizer

_PROBE = 100e-6
"""How long the threads run between two readings of their clocks, to show which are on a CPU."""
_LONG_CALL = 0.005
"""Lateness beyond this may be the wait of a busy system for a CPU, and so is not counted."""
_BUSY = 0.1
"""Threads contend if they use this share of a CPU, and all but the busiest this share of that."""
_DOZING = 0.03
"""A sleeping thread is idle if it wakes between fewer than this share of the samples."""


class Sampler(Instrument):
    """Samples the stacks of all threads into a `Profile`.

    `rate` is in samples a second, `mode` is "wall" or "cpu", and `idle` keeps the threads that
    have nothing to do.
    """

    def __init__(self, rate: float = 100, mode: str = "wall", idle: bool = False) -> None:
        check_number("rate", rate, 1, MAX_RATE)
        check_flags(idle=idle)
        if mode not in ("wall", "cpu"):
            raise UsageError(
                f"mode must be 'wall' or 'cpu', or for a profile 'tasks', not {mode!r}"
            )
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
            is_steady = awake < 2 or pacer.is_contended
            allows_series = is_steady and len(self._threads) <= MAX_STACKS_AT_ONCE
            waits = pacer.until_samples(within if allows_series else 0)
            samples, running = self._take_samples(waits), set()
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
            self._observe(thread, sample.snapshot)
            if self._profile.mode == "cpu" and thread.used is not None:
                is_running = thread in running and thread.read_in == self._profile.samples
                self._charge_cpu(thread, thread.used, is_running, elapsed)
            else:
                self._charge_wall(thread, elapsed)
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
        self._note_crowding()
        profile.asked_samples = round(self._rate * profile.duration)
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
                known.rename(thread.name)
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
        """Take a sample after each wait, until the session ends or a thread wakes or starts."""
        known = self._threads.values()
        plan = plan_reading(known)
        clocked = [t for t in known if t.clock is not None and self._profile.mode == "cpu"]
        samples = [Sample(clocked) for _ in waits]
        moments = zip(waits, (sample.steps(plan) for sample in samples), strict=True)
        sleepers = [t for t in known if t.used == 0 and not t.is_skipped] if waits[1:] else []
        is_active = map(attrgetter("active"), repeat(self._session))
        with contextlib.suppress(OSError):  # The clock of a thread that has ended raises this.
            in_turn(moments, map(and_, while_quiet(sleepers, samples, len(known)), is_active))
        return list(filter(None, samples))

    def _observe(self, thread: ThreadState, snapshot: Snapshot) -> None:
        """Bring a thread's stack up to date. One that the snapshot did not read keeps its last."""
        thread.count_sample(position := snapshot.positions[thread.ident])
        thread.position = position
        if not thread.is_stale or not (raw_frames := snapshot.stack(thread.ident)):
            return
        thread.is_stale, thread.read_in = False, self._profile.samples
        frames, thread.is_purposeful = self._symbolizer.read(raw_frames)
        thread.is_ours = any(code is threads.FIRST_CODE for _, code, *_ in raw_frames[-4:])
        if thread.is_ours and not any(each.plugin for each in frames):
            frames = []
        thread.stack = self._symbolizer.stack(frames)
        if thread.stack not in self._waits and len(self._waits) <= MAX_STACKS:
            self._waits[thread.stack] = waits_for_work(frames)
        is_in_flag = raw_frames[0][1] is locks.Flag.wait.__code__  # A job's `stop.wait()` is there.
        thread.is_idle_loop = is_idle_loop(raw_frames)
        thread.is_waiting = (
            is_in_flag or thread.is_idle_loop or self._waits.get(thread.stack, False)
        )

    def _charge_wall(self, thread: ThreadState, elapsed: float) -> None:
        """Charge elapsed time to a thread's stack, or keep it until there is a stack."""
        thread.unread_seconds += elapsed
        thread.loop_idle_seconds += elapsed * thread.is_idle_loop
        if thread.read_in >= 0:
            seconds, thread.unread_seconds = thread.unread_seconds, 0.0
            shows_waits = self._profile.mode == "wall" and (
                self._keeps_idle or thread.is_purposeful
            )
            if shows_waits or not thread.is_waiting:
                self._charge(thread, thread.stack, seconds, elapsed)

    def _charge_cpu(
        self, thread: ThreadState, used: float, is_running: bool, elapsed: float
    ) -> None:
        """Keep CPU time until a sample finds the thread running, or a sleep would get it."""
        thread.uncharged_cpu += used
        if is_running:
            self._charge(thread, thread.stack, thread.uncharged_cpu, elapsed)
            thread.uncharged_cpu, thread.last_running = 0.0, thread.stack

    def _settle(self, thread: ThreadState) -> None:
        if thread.loop_idle_seconds > (self._last - self._began) / 2:
            self._profile.note(
                "the event loop was mostly idle; --mode tasks shows where its tasks wait"
            )
        if self._profile.mode == "cpu" and thread.track:
            self._profile.count(thread.track, thread.last_running, thread.uncharged_cpu)

    def _charge(self, thread: ThreadState, stack: int, seconds: float, elapsed: float) -> None:
        if stack != ROOT:
            thread.track = thread.track or self._profile.track(thread.native_id or 0, thread.name)
            self._profile.count(thread.track, stack, seconds)
            self._profile.place(thread.track, stack, self._last - self._began, elapsed)

    def _note_crowding(self) -> None:
        """Say in what ways a large number of threads has made the profile less exact."""
        profile = self._profile
        if self._pacer and self._pacer.coarse_samples > profile.samples / 2:
            profile.note(
                "with this many threads, samples tend to land where the program releases the GIL: "
                "system calls may get the time of the Python code before them"
            )
        unread = sum(t.read_in < 0 and not t.is_skipped for t in self._threads.values())
        if unread and profile.samples and profile.mode == "wall":
            count = counted(unread, "thread")
            profile.note(f"the time ran out before {count} had been read; profile for longer")

    def _drop_idle_threads(self) -> None:
        """Leave out idle threads, unless all are idle: then where they wait is the answer."""
        profile = self._profile
        idle = [t.track for t in self._threads.values() if t.track and self._is_idle(t)]
        working = [track for track in profile.tracks if all(track is not each for each in idle)]
        programs = [t for t in self._threads.values() if t.read_in >= 0 and not t.is_ours]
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
    """Leave out threads that had just fallen asleep: a busy system runs the sampler just then."""
    if clocks:
        threads.sleep(_PROBE)
    # The state is read before the clock, so that a thread cannot run and fall asleep unseen.
    return {
        t for t in clocks if waits_for_cpu(t.native_id) or (cpu_time(t.native_id) or 0) > clocks[t]
    }
