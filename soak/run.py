"""Everything at once, for a long time, with the promises checked throughout. Linux only.

Each round makes mischief for a few seconds, some under a fault, and then mends the files and waits
until every process shows what is on disk. The program's home folder is read-only all along.
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mischief
from mischief import Editor
from served import Broken, Held, Served

_RELOADS_A_SECOND = 10_000 / 600
_CALLS_A_SECOND = 10_000_000 / 600
_MOST_GROWTH = Held(resident=5, heap=1, blocks=5000, threads=0, descriptors=0)
_FAULTS = (mischief.no_descriptors, mischief.unreadable_folder, mischief.full_disk)
Holdings = dict[int, Held]


def one_round(
    served: Served, editor: Editor, chance: random.Random, seconds: float, fault, is_measured: bool
) -> None:
    before, until = served.calls(), time.monotonic() + seconds

    def visit() -> None:
        while time.monotonic() < until:
            mischief.visit(served, chance, fault is not mischief.no_descriptors, is_measured)

    with fault(served) if fault else contextlib.nullcontext(), ThreadPoolExecutor() as pool:
        others = [pool.submit(visit), pool.submit(editor.install)]
        while time.monotonic() < until:
            editor.step()
            served.check()
            time.sleep(0.025)
        for other in others:
            other.result()
    editor.mend()
    served.wait_until(
        lambda: all(report["seen"] == editor.expected for report in served.latest.values()),
        f"{editor.expected}, which is on disk",
    )
    served.wait_until(
        lambda: all(count > before.get(key, 0) for key, count in served.calls().items()),
        "every thread and task to go on",
    )


def at_rest(served: Served) -> Holdings:
    """Wait until nothing is left behind, and return what each process then holds."""

    def leftovers() -> list[object]:
        return [
            (host["pid"], each)
            for host in served.status()
            for each in host["instruments"] + host["plugins"]
            if isinstance(each, str) or each["state"] != "live" or each["lingering"]
        ]

    try:
        served.wait_until(lambda: not leftovers(), "nothing to be stale, lingering or attached")
    except Broken as error:
        raise Broken(f"{error}\nleft: {leftovers()}") from None
    samples = [time.sleep(0.1) or served.holdings() for _ in range(5)]
    return {pid: Held(*map(min, *(sample[pid] for sample in samples))) for pid in samples[0]}


def growth(history: list[Holdings]) -> Held:
    """The most that a process's median of each measure grew from the second quarter to the last."""
    quarter = max(len(history) // 4, 1)

    def median(part: list[Holdings], pid: int, index: int) -> float:
        return statistics.median(holdings[pid][index] for holdings in part)

    early, late = history[quarter : 2 * quarter], history[-quarter:]
    return Held._make(
        max(median(late, pid, index) - median(early, pid, index) for pid in history[0])
        for index in range(len(Held._fields))
    )


def soak(served: Served, seconds: float, seed: int, is_full: bool) -> None:
    editor, chance = Editor(served, seed), random.Random(seed)
    served.start()
    began, history, length = time.monotonic(), [], min(seconds / 8, 12)
    is_enough = False  # a slow machine gets up to twice the time to reach the counts
    while (share := (time.monotonic() - began) / seconds) < 2 - is_enough or len(history) < 8:
        fault = _FAULTS[len(history) // 2 % 3] if len(history) % 2 else None
        if share > 0.8 and len(history) > 5 and served.hears_stderr:
            fault = mischief.closed_stderr
        one_round(served, editor, chance, length / 4 if fault else length, fault, share > 0.2)
        history.append(holdings := at_rest(served))
        first, calls = served.latest[served.process.pid], sum(served.calls().values())
        reloads = first["reloads"]
        is_enough = not is_full or (
            reloads >= _RELOADS_A_SECOND * seconds and calls >= _CALLS_A_SECOND * seconds
        )
        print(
            f"{time.monotonic() - began:4.0f} s  {reloads:6,} reloads  {calls:10,} calls  "
            f"{holdings[served.process.pid]}  {fault.__name__.replace('_', ' ') if fault else ''}",
            flush=True,
        )
    served.stop()
    if served.wrong:
        raise Broken(served.wrong[0])
    grown = growth(history)
    print(f"{dict(mischief.done, fork=first['forks'])}")
    print(f"growth: {grown}")
    measures = Held._fields if is_full else ("threads", "descriptors")
    if any(getattr(grown, each) > getattr(_MOST_GROWTH, each) for each in measures):
        raise Broken("a process has grown")
    if not is_enough:
        raise Broken("too few reloads or calls to tell; is the machine busy?")
    print(f"{reloads:,} reloads in the first process, {calls:,} calls in all, none wrong")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"seed {options.seed}")
    with tempfile.TemporaryDirectory(prefix="soak") as folder:
        served = Served(Path(folder))
        try:
            # A short run is still warming up, so its memory and its counts tell nothing.
            soak(served, options.seconds, options.seed, is_full=options.seconds >= 300)
        except Broken as error:
            print(*served.log, f"BROKEN: {error}", sep="\n")
            return 1
        finally:
            served.kill()
    return 0


if __name__ == "__main__":
    sys.exit(main())
