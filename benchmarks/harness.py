"""What the benchmarks share: plugin sources, timing, and one form of result."""

import os
import platform
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parent.parent


def plugin_source(result: object, hook: str = "value") -> str:
    return f"from hotplug import hookimpl\n\n\n@hookimpl\ndef {hook}():\n    return {result!r}\n"


def best_of(statements: list[str], names: dict[str, object], rounds: int = 25) -> list[float]:
    """Seconds for each statement: the best of interleaved rounds, so that noise hits all alike."""
    timers = [timeit.Timer(statement, globals=names) for statement in statements]
    counts = [max(1, int(0.01 / (timer.timeit(50) / 50))) for timer in timers]
    times = [
        [timer.timeit(count) / count for timer, count in zip(timers, counts, strict=True)]
        for _ in range(rounds)
    ]
    return [min(column) for column in zip(*times, strict=True)]


def median_time(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(seconds) >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def report(what: str, ours: str, peer: str, figure: str, target: str, met: bool) -> None:
    """Print one result as a row of a Markdown table."""
    verdict = "MISSED" if not met else "met" if target else ""
    print(f"| {what} | {ours} | {peer} | {figure} | {target} | {verdict} |", flush=True)


def machine() -> str:
    python = f"{platform.python_implementation()} {sys.version.split()[0]}"
    return f"{python}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores"
