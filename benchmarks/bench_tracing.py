"""What `trace`, `top`, `stacks` and `memory` cost the code that they do not watch, and 200
attach and detach cycles of each with busy threads and reloads going on."""

import contextlib
import gc
import itertools
import statistics
import sys
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

from hotplug.testing import TemporaryHost

from harness import duration, plugin_source, report

ROUNDS, CYCLES = 60, 200
TRACE = {"target": "__main__:watched", "args": True, "lines": True}
OPTIONS = {
    "trace": TRACE,
    "top": {},
    "stacks": {},
    "memory": {"frames": 3},
}


def helper(number):
    return number + 1


def watched():
    return helper(1)


def untraced():
    """Call-heavy, and through a helper that the traced function uses too."""
    total = 0
    for _ in range(30_000):
        total = helper(total)


def raising():
    for _ in range(5000):
        with contextlib.suppress(KeyError):
            fail()


def fail():
    raise KeyError


def cpu_time(action):
    """The best of a few runs, on this thread's own clock."""
    times = []
    for _ in range(4):
        began = time.thread_time()
        action()
        times.append(time.thread_time() - began)
    return min(times)


def overhead(host):
    """Rounds with and without take turns, so that the machine's drift hits both alike."""
    rounds = {untraced: [], raising: []}
    for _ in range(ROUNDS):
        for work, times in rounds.items():
            before = cpu_time(work)
            with host.attach("trace", **TRACE):
                watched()
                times.append((before, cpu_time(work)))
    for what, work in (("untraced code", untraced), ("untraced code that only raises", raising)):
        ratio = statistics.median(during / before for before, during in rounds[work])
        without, during = (duration(min(column)) for column in zip(*rounds[work], strict=True))
        report(f"{what} during trace", during, without, f"{ratio:.3f}x", "<= 1.02x", ratio <= 1.02)


def afterwards(host, value):
    """Against twins that no instrument has touched: the same code, and a host of their own."""
    twins = {"helper": None}
    exec("def helper(number): return number + 1\ndef watched(): return helper(1)", twins)
    with started() as (_, twin_value):
        for name, options in OPTIONS.items():
            with host.attach(name, **options):
                watched()
                value()

        def loop(function, hook):
            source = "lambda: [(function(), hook()) for _ in range(5000)]"
            return eval(source, {"function": function, "hook": hook})

        ours, twin = loop(watched, value), loop(twins["watched"], twin_value)
        pairs = [(cpu_time(ours), cpu_time(twin)) for _ in range(ROUNDS)]
    ratio = statistics.median(after / never for after, never in pairs)
    after, never = (duration(min(column)) for column in zip(*pairs, strict=True))
    report("watched code after detaching", after, never, f"{ratio:.3f}x", "<= 1.02x", ratio <= 1.02)


def settings():
    found = [sys.getprofile(), sys.gettrace(), sys.getswitchinterval(), tracemalloc.is_tracing()]
    found += [gc.isenabled(), watched.__code__, dict(vars(watched))]
    if sys.version_info >= (3, 12):
        events = sys.monitoring
        for tool, function in itertools.product(range(6), (watched, helper)):
            found += [events.get_tool(tool), events.get_events(tool)]
            found += [events.get_local_events(tool, function.__code__)]
    return found


@contextlib.contextmanager
def busy(host, value):
    """Two threads that call, and one that reloads. Yields what went wrong, and the reloads."""
    stop, wrong, reloads = threading.Event(), [], []

    def call():
        while not stop.is_set():
            try:
                assert all(watched() == 2 and len(value()) == 1 for _ in range(50))
            except Exception as error:
                wrong.append(error)
            time.sleep(0)

    def reload():
        while not stop.wait(0.02):
            reloads.append(host.write("one.py", plugin_source(len(reloads) + 1)).name)

    threads = [threading.Thread(target=target) for target in (call, call, reload)]
    for thread in threads:
        thread.start()
    try:
        yield wrong, reloads
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def objects():
    gc.collect()
    return len(gc.get_objects())


def cycles(host, value, name):
    targets = itertools.cycle([TRACE["target"], "value", "one:value"])

    def cycle(times):
        with busy(host, value) as (wrong, reloads):
            for _ in range(times):
                target = {"target": next(targets)} if name == "trace" else {}
                with host.attach(name, **OPTIONS[name] | target):
                    time.sleep(0.003)
        time.sleep(0.3)
        return len(wrong), len(reloads)

    before = settings()
    cycle(10)
    held, threads = objects(), threading.active_count()
    wrong, reloads = cycle(CYCLES)
    lingering = host.status().plugin("one").lingering
    grown = objects() - held - reloads  # the host keeps one event for each reload
    is_same = settings() == before and threading.active_count() <= threads
    figure = (
        f"{grown:+} objects, {lingering} lingering, settings {'kept' if is_same else 'CHANGED'}"
    )
    met = is_same and not wrong and not lingering and grown < CYCLES
    ours = f"{wrong} bad calls, {reloads} reloads"
    report(f"{CYCLES} cycles of {name}", ours, "-", figure, "no crash, hang or leak", met)


@contextlib.contextmanager
def started():
    with (
        tempfile.TemporaryDirectory() as folder,
        TemporaryHost(Path(folder), control=False) as host,
    ):

        @host.hookpoint
        def value(): ...

        host.write("one.py", plugin_source(0))
        yield host, value


def main():
    with started() as (host, value):
        overhead(host)
        afterwards(host, value)
        for name in OPTIONS:
            cycles(host, value, name)


if __name__ == "__main__":
    main()
