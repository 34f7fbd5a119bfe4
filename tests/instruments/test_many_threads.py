"""Reloads and instruments in a program with hundreds of threads."""

import contextlib
import json
import sys
import threading
import time

import pytest

from hotplug.instruments.profile import summary
from hotplug.instruments.stack.snapshot import MAX_STACKS_AT_ONCE
from hotplug.instruments.wire import to_wire

from support.common import DEADLINE, answering, saying, wait_until
from support.profiles import running, share, spin

MANY = 300
needs_clocks = pytest.mark.skipif(sys.platform != "linux", reason="needs other threads' clocks")
needs_gil = pytest.mark.skipif("t" in sys.abiflags, reason="is about waiting for the GIL")
NOTES_INTERVAL = answering("SEEN", "import sys\nSEEN = sys.getswitchinterval()")


@contextlib.contextmanager
def crowd(count, period=None, depth=20):
    """Threads that wake every `period` seconds, or never. Their depths differ by up to 6."""
    stop, arrived = threading.Lock(), threading.Semaphore(0)

    def descend(left):
        if left:
            return descend(left - 1)
        arrived.release()
        while not stop.acquire(timeout=period or -1):
            pass
        return stop.release()

    threads = [
        threading.Thread(target=descend, args=(depth + number % 7,), name=f"crowd {number}")
        for number in range(count)
    ]
    with stop:
        for thread in threads:
            thread.start()
            assert arrived.acquire(timeout=DEADLINE)
        yield
    for thread in threads:
        thread.join(DEADLINE)


@pytest.fixture
def intervals(monkeypatch):
    """Every switch interval that hotplug sets."""
    found, set_interval = [], sys.setswitchinterval
    monkeypatch.setattr(sys, "setswitchinterval", lambda s: (found.append(s), set_interval(s)))
    return found


@needs_gil
@pytest.mark.parametrize("action", ["save", "profile", "top"])
def test_hundreds_of_waking_threads_never_get_a_short_switch_interval(
    host, greet, intervals, action
):
    before = sys.getswitchinterval()
    with crowd(MANY, period=0.05):
        intervals.clear()
        if action == "save":
            host.write("a.py", saying("saved"))
            assert greet() == ["saved"]
        else:
            assert host.attach(action, duration=0.6).wait(DEADLINE)
        assert min(intervals) > 1e-3
    wait_until(lambda: sys.getswitchinterval() == before)


@needs_gil
@needs_clocks
def test_a_save_is_still_hurried_beside_a_pool_of_idle_threads(host, greet):
    def interval_during_a_save():
        host.write("a.py", f"{NOTES_INTERVAL}# {time.monotonic()}")
        return greet()[0]

    with crowd(60):
        wait_until(lambda: interval_during_a_save() < 500e-6)


def test_stacks_has_the_whole_stack_of_every_thread(host):
    with crowd(MANY):
        result = host.attach("stacks").result
    depths = {
        thread["name"]: sum("descend" in frame["function"] for frame in thread["frames"])
        for thread in result["threads"]
        if thread["name"].startswith("crowd")
    }
    assert depths == {f"crowd {number}": 21 + number % 7 for number in range(MANY)}
    assert result["threads"][0]["name"] == "MainThread"
    assert json.dumps(to_wire("stacks", result)) == json.dumps(result)


def test_threads_that_take_turns_each_get_all_of_their_time(host):
    def profile_of_all():
        profile = host.attach("profile", duration=1, idle=True).result
        tracks = [track for track in profile.tracks if track.name.startswith("crowd")]
        return len(tracks) == MANY and tracks

    with crowd(MANY, period=0.1):
        tracks = wait_until(profile_of_all)
    seconds = [sum(track.totals.values()) for track in tracks]
    assert min(seconds) == pytest.approx(max(seconds))


@needs_clocks
@pytest.mark.parametrize("mode", ["wall", "cpu"])
def test_the_one_busy_thread_among_hundreds_is_found(host, mode):
    def finds_it():
        profile = host.attach("profile", duration=1, mode=mode).result
        hot = summary.hottest_lines(profile)
        return hot and hot[0].frame.function == "spin" and share(profile, "spin") > 0.5

    with crowd(MANY), running(spin):
        wait_until(finds_it)


@needs_gil
def test_a_profile_says_how_many_threads_made_it_less_exact(host):
    def notes_of_a_short_profile():
        profile = host.attach("profile", duration=0.05, rate=30).result
        return profile.samples and " ".join(profile.notes)

    with crowd(5 * MAX_STACKS_AT_ONCE, period=0.05):
        notes = wait_until(notes_of_a_short_profile)
    assert "tend to land where the program releases the GIL" in notes
    assert "had been read; profile for longer" in notes
