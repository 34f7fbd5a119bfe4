"""What it costs to follow a folder of 1,000 or 10,000 plugins: idle, and for one change."""

import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import hotplug
from hotplug.sources.catalog import Catalog
from hotplug.sources.trust import Trust
from hotplug.sources.watch.scanner import Scanner

from harness import duration, plugin_source, report

SIZES = (1_000, 10_000)
IDLE_SECONDS = 20
SHAPES = {"files": "{}.py", "packages": "{}/__init__.py"}


def save(folder: Path, shape: str, name: str, result: object) -> None:
    path = folder / shape.format(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(plugin_source(result))


def remove(folder: Path, shape: str, name: str) -> None:
    if (folder / name).is_dir():
        shutil.rmtree(folder / name)
    else:
        (folder / shape.format(name)).unlink()


def scan_cost(scanner: Scanner, change: Callable[[int], None]) -> float:
    """The median processor time that the scanner takes from a change until it returns it."""
    costs = []
    for number in range(7):
        change(number)
        began = time.thread_time()
        while not scanner.scan():
            scanner.wait(max(scanner.next_due(asked=False) - time.monotonic(), 0))
        costs.append(time.thread_time() - began)
    return statistics.median(costs)


def backstop_pause(scanner: Scanner) -> float:
    """The longest of three turns of the backstop. The first lists the folder."""
    pauses = []
    for _ in range(3):
        time.sleep(max(scanner.next_due(asked=False) - time.monotonic(), 0))
        began = time.perf_counter()
        scanner.scan()
        pauses.append(time.perf_counter() - began)
    return max(pauses)


def scan_costs(folder: Path, shape: str) -> dict[str, float]:
    catalog = Catalog(None, Trust(False, None, None))
    catalog.add_folder(str(folder))
    scanner = Scanner(catalog, watch=True, poll=False)
    scanner.scan(everything=True, asked=True, first=True)
    costs = {
        "backstop": backstop_pause(scanner),
        "a save": scan_cost(scanner, lambda n: save(folder, shape, "p0", f"saved {n}")),
        "a new plugin": scan_cost(scanner, lambda n: save(folder, shape, f"new{n}", f"new {n}")),
        "a removal": scan_cost(scanner, lambda n: remove(folder, shape, f"new{n}")),
    }
    scanner.relax()
    scanner.watcher.close()
    return costs


def idle_share(folder: Path) -> float:
    """The percentage of a core that a whole host uses while nothing changes."""
    with hotplug.Host(folder, group=None):
        time.sleep(1)
        began = time.process_time()
        time.sleep(IDLE_SECONDS)
        return 100 * (time.process_time() - began) / IDLE_SECONDS


def measure(kind: str, shape: str) -> bool:
    with tempfile.TemporaryDirectory() as top:
        folder, costs = Path(top), []
        for size in SIZES:
            for number in range(size):
                save(folder, shape, f"p{number}", number)
            costs.append(scan_costs(folder, shape))
        idle = idle_share(folder)
    small, large = costs
    among, results = f"among 10,000 {kind}", [idle < 1]
    report(f"idle host with 10,000 {kind}", f"{idle:.2f}% of a core", "", "", "under 1%", idle < 1)
    report(f"longest backstop turn {among}", duration(large.pop("backstop")), "", "", "", True)
    for change, cost in large.items():
        ratio, peer = cost / small[change], f"among 1,000: {duration(small[change])}"
        results.append(ratio <= 2)
        what = f"scan of {change} {among}"
        report(what, duration(cost), peer, f"{ratio:.2f}", "at most 2", ratio <= 2)
    return all(results)


if __name__ == "__main__":
    met = [measure(kind, SHAPES[kind]) for kind in sys.argv[1:] or SHAPES]
    sys.exit(not all(met))
