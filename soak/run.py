"""Everything at once, for a long time, with the promises checked throughout. Linux only.

Each round makes mischief for a few seconds, some under a fault, and then mends the files and waits
until every process shows what is on disk. The program's home folder is read-only all along.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

import faults
from editor import done
from leftovers import Holdings, at_rest, growth
from rounds import Rounds
from served import Broken, Held, Served, prepare

_MOST_GROWTH = Held(resident=5, heap=1, blocks=5000, threads=1, descriptors=1)
"""One thread and one descriptor come and go between rounds."""
_WARM_AFTER = 10_000
"""With fewer reloads, the processes are still warming up and their memory tells nothing."""
_RELOADS = ("loaded", "reloaded")
_EVENTS = ("trial", "rejected", "failed", "patched", "fork", "SIGHUP")


def soak(lasting: Served, restarted: Served, options: argparse.Namespace) -> None:
    rounds, history = Rounds(lasting, restarted, options.seed), list[Holdings]()
    lasting.start()
    restarted.start()
    began, length = time.monotonic(), min(options.seconds / 15, 60)
    passing = itertools.cycle(faults.PASSING)

    def progress() -> float:
        elapsed = time.monotonic() - began
        return max(elapsed / options.seconds, lasting.events(*_RELOADS) / options.reloads)

    def play(seconds: float, fault=None) -> None:
        rounds.play(seconds, fault, is_measured=progress() > 0.2)
        history.append(holdings := at_rest(lasting, history[0] if history else None))
        print(
            f"{time.monotonic() - began:4.0f} s  {lasting.events(*_RELOADS):7,} reloads  "
            f"{sum(lasting.calls().values()):10,} calls  {holdings[lasting.process.pid]}  "
            f"{fault.__name__.replace('_', ' ') if fault else ''}",
            flush=True,
        )

    for number in itertools.count():
        if progress() >= 1 and number >= len(faults.PASSING):
            break
        if progress() < 1:
            play(length)
        play(max(length / 6, 2), next(passing))
    play(length / 2, faults.closed_stderr)
    for run in (lasting, restarted):
        run.check()
        run.stop()  # From here on, hook calls are meant to raise.
    conclude(lasting, growth(history))


def conclude(lasting: Served, grown: Held) -> None:
    reloads, calls = lasting.events(*_RELOADS), sum(lasting.calls().values())
    print(f"done: {dict(done)}")
    print(f"events: { {kind: lasting.events(kind) for kind in _EVENTS} }")
    print(f"growth: {grown}")
    print(f"{reloads:,} reloads and {calls:,} calls in the three lasting processes, none wrong")
    measures = Held._fields if reloads >= _WARM_AFTER else ("threads", "descriptors")
    if any(getattr(grown, each) > getattr(_MOST_GROWTH, each) for each in measures):
        raise Broken("a process has grown")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="end after about this long")
    parser.add_argument("--reloads", type=int, default=10**9, help="or after this many reloads")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"seed {options.seed}")
    with tempfile.TemporaryDirectory(prefix="soak") as name:
        prepare(folder := Path(name))
        runs = Served(folder, "main", 3), Served(folder, "restarted", 1)
        try:
            soak(*runs, options)
        except Broken as error:
            for run, title in zip(runs, ("lasting", "restarted"), strict=True):
                print(f"The log of the {title} run ends:", *run.log, sep="\n")
            print(f"BROKEN: {error}")
            return 1
        finally:
            for run in runs:
                run.kill()
    return 0


if __name__ == "__main__":
    sys.exit(main())
