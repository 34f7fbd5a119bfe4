"""A program's rate of calls in its worst second, during a save or a command, by number of threads.

The program makes 2,000 calls a second in all, from threads that are 60 frames deep and otherwise
asleep. It counts them in a shared file, which this process reads every 50 ms. The figure is the
worst one-second window, as a share of the rate just before.

A second program has a few threads that never sleep, so that it notices any time taken from it.

Arguments narrow the run, as in `bench_threads.py 500 sleepy save one` or `bench_threads.py busy`.
"""

import contextlib
import itertools
import mmap
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import plugin_source, report

HOTPLUG = [sys.executable, "-m", "hotplug"]
STEP = 0.05
STEPS_A_SECOND = round(1 / STEP)
ACTIONS = ("save", "profile", "top", "stacks")
THREADS = {"sleepy": [1, 20, 100, 500, 2000], "busy": [1, 4, 16]}
CORES = {"one": 1, "two": 2}
FILLER = "".join(
    f"def f{n}(a, b):\n    x = [a + k for k in b]\n    return x, {n}\n" for n in range(1000)
)
PROGRAM = """
import mmap, random, threading, time
import hotplug

@hotplug.hookpoint(firstresult=True)
def value(): ...

def work(shared, depth):
    if depth:
        return work(shared, depth - 1)
    while True:
        if {is_sleepy}:
            time.sleep(random.uniform(0.5, 1.5) * {threads} / 2000)
        sum(range(2000))
        shared[1] = value()
        shared[0] += 1

def main():
    with open("counts", "r+b") as file:
        shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    for _ in range({threads}):
        threading.Thread(target=work, args=(shared, 60), daemon=True).start()
    print("up", flush=True)
    time.sleep(3600)
"""


@contextlib.contextmanager
def serving(kind: str, threads: int, cores: int):
    """Yield the program's folder, its pid, and its count of calls with its latest answer."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "plugins").mkdir()
        (folder / "plugins/a.py").write_text(plugin_source(0))
        (folder / "app.py").write_text(PROGRAM.format(threads=threads, is_sleepy=kind == "sleepy"))
        (folder / "counts").write_bytes(bytes(16))
        allowed = sorted(os.sched_getaffinity(0))[-cores:]
        program = subprocess.Popen(
            [*HOTPLUG, "serve", "app:main"],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        )
        with program, (folder / "counts").open("r+b") as file:
            try:
                assert program.stdout.readline() == b"up\n"
                time.sleep(1 + threads / 2000)
                yield folder, program.pid, memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
            finally:
                program.kill()


def rates(shared, is_done) -> list[float]:
    """Calls a second in each window of one second, until `is_done` and for a moment after."""
    readings, left = [], STEPS_A_SECOND // 2
    while left > 0 or len(readings) <= STEPS_A_SECOND:
        assert len(readings) < 60 * STEPS_A_SECOND, "it did not end within a minute"
        readings.append((time.perf_counter(), shared[0]))
        left -= bool(is_done())
        time.sleep(STEP)
    windows = zip(readings, readings[STEPS_A_SECOND:], strict=False)
    return [(after - before) / (end - start) for (start, before), (end, after) in windows]


def during(action: str, folder: Path, pid: int, shared) -> list[float]:
    if action == "save":
        (folder / "plugins/a.py").write_text(plugin_source(1) + FILLER)
        return rates(shared, lambda: shared[1] == 1)
    options = {"profile": ["-d", "2"], "top": ["-d", "2"], "stacks": []}[action]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # The command's own work, such as starting Python and printing, is not the host's doing.
    command = ["nice", "-n", "19", *HOTPLUG, action, "--host", str(pid), *options]
    with subprocess.Popen(command, cwd=folder, **quiet) as client:
        found = rates(shared, lambda: client.poll() is not None)
    assert client.returncode == 0, f"hotplug {action} failed"
    return found


def chosen(options) -> list[str]:
    return [each for each in options if each in sys.argv] or list(options)


def measure(kind: str, threads: int, cores: str) -> None:
    with serving(kind, threads, CORES[cores]) as (folder, pid, shared):
        for action in chosen(ACTIONS):
            [before, *_] = rates(shared, lambda: True)
            worst = min(during(action, folder, pid, shared))
            what = f"{action}, {kind} threads: {threads:,}, cores: {cores}"
            ours, peer = f"{worst:,.0f} calls a second", f"before: {before:,.0f}"
            report(what, ours, peer, f"{worst / before:.0%}", "at least 70%", worst >= 0.7 * before)


def main() -> None:
    counts = [int(word) for word in sys.argv if word.isdigit()]
    for kind in chosen(THREADS):
        for threads, cores in itertools.product(counts or THREADS[kind], chosen(CORES)):
            measure(kind, threads, cores)


if __name__ == "__main__":
    main()
