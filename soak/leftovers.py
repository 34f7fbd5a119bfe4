"""What the processes hold between rounds, and whether that grows."""

import statistics
import time

from served import PATIENCE, Broken, Held, Served

Holdings = dict[int, Held]


def _is_settled(plugin: dict) -> bool:
    return plugin["state"] == "live" and not plugin["lingering"] and not plugin["trial"]


def _has_more_threads(now: Holdings, first: Holdings) -> bool:
    return any(now[pid].threads > held.threads + 1 for pid, held in first.items())


def at_rest(served: Served, first: Holdings | None) -> Holdings:
    """Wait until nothing is left behind, and return what each process then holds."""

    def leftovers() -> list[object]:
        time.sleep(0.5)
        return [
            (host["pid"], each)
            for host in served.status()
            for each in host["instruments"] + host["plugins"]
            if isinstance(each, str) or not _is_settled(each)
        ]

    try:
        served.wait_until(lambda: not leftovers(), "nothing to be left behind")
    except Broken as error:
        raise Broken(f"{error}\nleft: {leftovers()}") from None
    # A command that outlasted its signal handler may still run. A thread that stays is growth.
    deadline = time.monotonic() + PATIENCE
    while first and _has_more_threads(served.holdings(), first) and time.monotonic() < deadline:
        time.sleep(0.1)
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
