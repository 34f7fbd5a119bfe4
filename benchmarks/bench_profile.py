"""The sampler beside py-spy and Python 3.15's own: how true its shares are, and what it costs."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy

import hotplug

import pauses
from harness import report

SECONDS, RUNS = 15, 5
"""At 100 Hz, independent samples would move a share by about 1.3 points in that time."""
ROUNDS = 9
STARTING = 0.5
PID = str(os.getpid())
NUMBERS = numpy.random.default_rng(1).random(200_000)
SENDER, RECEIVER = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)


def spin(count):
    for _ in range(count):
        pass


def tiny():
    pass


def calls(count):
    for _ in range(count):
        tiny()


def write():
    SENDER.send(b"x")
    RECEIVER.recv(1)


CASES = {
    "a 70/30 split": (lambda: spin(70_000), lambda: spin(30_000)),
    "a call-heavy split": (lambda: calls(30_000), lambda: spin(60_000)),
    "Python, then a socket write": (lambda: spin(100_000), write),
    "Python and numpy by turns": (lambda: spin(100_000), lambda: numpy.sort(NUMBERS)),
}


def first_part(work):
    work()


def by_turns(first, second, stop, times):
    while not stop.is_set():
        began = time.perf_counter()
        first_part(first)
        between = time.perf_counter()
        second()
        times[0] += between - began
        times[1] += time.perf_counter() - between


@contextlib.contextmanager
def working(target, *arguments, threads=1):
    stop = threading.Event()
    workers = [
        threading.Thread(target=target, args=(*arguments[:-1], stop, arguments[-1]))
        for _ in range(threads)
    ]
    for worker in workers:
        worker.start()
    try:
        yield
    finally:
        stop.set()
        for worker in workers:
            worker.join()


@contextlib.contextmanager
def from_outside(command, file):
    """Yields a list, which afterwards holds a peer's stacks. It stays empty without ptrace."""
    stacks = []
    file.unlink(missing_ok=True)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        time.sleep(STARTING)
        yield stacks
        process.send_signal(signal.SIGINT)
    if file.exists():
        lines = (line.rpartition(" ") for line in file.read_text().splitlines())
        stacks += [(stack, int(count)) for stack, _, count in lines]


def py_spy(folder):
    program = shutil.which("py-spy", path=os.path.dirname(sys.executable))
    file = Path(folder, "py-spy.txt")
    return from_outside([program, "record", "--idle", "-f", "raw", "-o", file, "-p", PID], file)


def standard_sampler(folder):
    file = Path(folder, "sampling.txt")
    options = ["-a", "-r", "100", "--collapsed", "-o", file, PID]
    return from_outside([sys.executable, "-m", "profiling.sampling", "attach", *options], file)


PEERS = {"py-spy": py_spy}
if sys.version_info >= (3, 15):
    PEERS["profiling.sampling"] = standard_sampler


def error(stacks, times):
    """The points by which the reported share of the first part is off, and that share in words."""
    whole = sum(weight for stack, weight in stacks if "by_turns" in stack)
    if not whole:
        return None, "could not attach"
    share = sum(weight for stack, weight in stacks if "first_part" in stack) / whole
    truth = times[0] / sum(times)
    return abs(share - truth) * 100, f"{share:.0%} for {truth:.0%}"


def accuracy(host, folder):
    for name, parts in CASES.items():
        runs, beside = [], []
        for _ in range(RUNS):
            with working(by_turns, *parts, times := [0.0, 0.0]):
                profile = host.attach("profile", duration=SECONDS).result
            stacks = [([f.function for f in frames], s) for _, frames, s in profile.stacks()]
            runs.append(error(stacks, times))
        for peer_name, peer in PEERS.items():
            with peer(folder) as stacks, working(by_turns, *parts, times := [0.0, 0.0]):
                time.sleep(SECONDS)
            beside.append(f"{peer_name} {error(stacks, times)[1]}")
        points, ours = max(runs)
        what = f"share, worst of {RUNS}: {name}"
        report(what, ours, ", ".join(beside), f"{points:.1f} points", "2 points", points <= 2)


def overhead(host, folder, threads, most):
    rates, attached = [], set()

    @contextlib.contextmanager
    def ours():
        with host.attach("profile") as attachment:
            yield
        rates.append(attachment.result.samples / attachment.result.duration)

    @contextlib.contextmanager
    def theirs(name):
        with PEERS[name](folder) as stacks:
            yield
        attached.update([name] if stacks else [])

    peers = {name: functools.partial(theirs, name) for name in PEERS}
    found = pauses.costs(threads, {"hotplug": ours} | peers, ROUNDS)
    cost = found.pop("hotplug")
    beside = (f"{n} {found[n]:.1%}" if n in attached else f"{n} could not attach" for n in found)
    what = f"pauses at 100 Hz, {threads} busy thread{'s' * (threads > 1)}"
    got = f"{cost:.1%}, {statistics.median(rates):.0f} samples a second"
    figure = f"{cost:.1%}" if cost >= 0 else "lost in the noise"
    report(what, got, ", ".join(beside), figure, f"{most:.0%}", 0 <= cost <= most)


def settings():
    return json.dumps([sys.getswitchinterval(), repr(sys.gettrace()), threading.active_count()])


def best_time():
    times = []
    for _ in range(20):
        began = time.thread_time()
        calls(20_000)
        times.append(time.thread_time() - began)
    return min(times)


def after_detaching(host):
    state, ratios = settings(), []
    for _ in range(40):
        before = best_time()
        host.attach("profile", duration=0.03).wait()
        ratios.append(best_time() / before)
    cost = statistics.median(ratios)
    same = "settings as they were" if settings() == state else "SETTINGS CHANGED"
    met = cost < 1.02 and settings() == state
    report("run time after detaching", f"{cost:.3f}x", "", same, "nothing measurable", met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, hotplug.Host(folder) as host:
        after_detaching(host)
        accuracy(host, folder)
        overhead(host, folder, 1, 0.02)
        overhead(host, folder, 4, 0.05)
