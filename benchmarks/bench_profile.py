"""The sampler beside py-spy: how true its shares are, and what it costs."""

import contextlib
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

from harness import report

SECONDS = 15
"""At 100 Hz, chance alone then moves a share by about 1.3 points."""
ROUNDS, ROUND = 75, 0.3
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
def py_spy(folder):
    """Yields a list, which afterwards holds its stacks. It stays empty without ptrace."""
    stacks, file = [], Path(folder, "py-spy.txt")
    program = shutil.which("py-spy", path=os.path.dirname(sys.executable))
    arguments = ["record", "--idle", "-f", "raw", "-o", file, "-p", str(os.getpid())]
    file.unlink(missing_ok=True)
    with subprocess.Popen(
        [program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        process.stdout.readline()
        yield stacks
        process.send_signal(signal.SIGINT)
        process.communicate()
    if file.exists():
        lines = (line.rpartition(" ") for line in file.read_text().splitlines())
        stacks += [(stack, int(count)) for stack, _, count in lines]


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
        times, peer_times = [0.0, 0.0], [0.0, 0.0]
        with working(by_turns, *parts, times):
            profile = host.attach("profile", duration=SECONDS).result
        stacks = [([f.function for f in frames], s) for _, frames, s in profile.stacks()]
        with py_spy(folder) as peer, working(by_turns, *parts, peer_times):
            time.sleep(SECONDS / 2)
        points, ours = error(stacks, times)
        theirs = f"py-spy {error(peer, peer_times)[1]}"
        report(f"share: {name}", ours, theirs, f"{points:.1f} points", "5 points", points <= 5)


def busy(stop, done):
    while not stop.is_set():
        spin(5000)
        done.append(None)


def speed(done):
    count, began = len(done), time.perf_counter()
    time.sleep(ROUND)
    return (len(done) - count) / (time.perf_counter() - began)


def overhead(host, folder, threads, most):
    """Each round is set against the unsampled rounds on either side of it."""
    ours, theirs, rates, done = [], [], [], []
    with working(busy, done, threads=threads):
        before = speed(done)
        for number in range(ROUNDS):
            with host.attach("profile") as attachment:
                sampled = speed(done)
            rates.append(attachment.result.samples / attachment.result.duration)
            ours.append((before + (before := speed(done))) / 2 / sampled)
            if number % 3 == 0:
                with py_spy(folder) as stacks:
                    spied = speed(done)
                ratio = (before + (before := speed(done))) / 2 / spied
                theirs += [ratio] if stacks else []
    cost = statistics.median(ours)
    peer = f"py-spy {statistics.median(theirs):.3f}x" if theirs else "py-spy could not attach"
    what = f"run time at 100 Hz, {threads} busy thread{'s' * (threads > 1)}"
    got = f"{cost:.3f}x, {statistics.median(rates):.0f} samples a second"
    report(what, got, peer, f"{cost - 1:+.1%}", f"{most:.0%}", cost - 1 <= most)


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
        overhead(host, folder, 1, 0.03)
        overhead(host, folder, 4, 0.10)
