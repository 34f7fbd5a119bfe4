"""How the cost of an operation grows with the plugins, hook points and dependencies beside it."""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import hotplug

from harness import duration, plugin_source, report

MANY = 10_000
SMALL, LARGE = 100, 1_000


def block(key: str, name: str) -> str:
    return f'# /// script\n# [tool.hotplug]\n# {key} = ["{name}"]\n# ///\n'


def write(folder: str, name: str, source: str) -> Path:
    path = Path(folder, name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    return path


@contextlib.contextmanager
def among(others: int, pattern: str):
    """A watching host whose plugins all answer one hook point, and the file of the first."""
    with tempfile.TemporaryDirectory() as folder:
        path = write(folder, pattern.format("a"), plugin_source(0))
        for number in range(others):
            write(folder, pattern.format(f"p{number}"), plugin_source(None))
        with hotplug.Host(folder, group=None) as host:
            yield path, host.hookpoint(name="value", firstresult=True)(lambda: None)


def save_to_live(path: Path, value, number: int) -> float:
    time.sleep(0.03)
    began = time.perf_counter()
    path.write_text(plugin_source(number))
    while value() != number:
        time.sleep(50e-6)
    return time.perf_counter() - began


def saves(kind: str, pattern: str) -> None:
    with among(0, pattern) as alone, among(MANY, pattern) as crowded:
        times = [[save_to_live(*each, n) for each in (alone, crowded)] for n in range(1, 61)]
    one, many = map(statistics.median, zip(*times, strict=True))
    what, figure = f"save to live among {MANY:,} {kind}", f"{many / one:.1f} times"
    report(what, duration(many), f"alone {duration(one)}", figure, "at most 2", many <= 2 * one)


def independent(number: int) -> str:
    return plugin_source(number)


def sharing_a_helper(number: int) -> str:
    return "import hotplug, _base\nhotplug.on_unload(int)\n" + plugin_source(number)


def with_generators(number: int) -> str:
    return "import hotplug, _base\n@hotplug.while_live\ndef held():\n    yield\n"


def chain_of_needs(number: int) -> str:
    return "import _base\n" + block("needs", f"p{number + 1}") + plugin_source(number)


def chain_of_order(number: int) -> str:
    return "import _base\n" + block("after", f"p{number + 1}") + plugin_source(number)


def own_hook_points(number: int) -> str:
    declaration = f"import hotplug, _base\n@hotplug.hookpoint\ndef point{number}(): ...\n"
    return declaration + plugin_source(number, f"point{number}")


def cpu_times(source, count: int) -> dict[str, float]:
    """The processor time of each operation, on all threads, with `count` such plugins."""
    times: dict[str, float] = {}

    def timed(what: str, action) -> None:
        began = time.process_time()
        action()
        times[what] = time.process_time() - began

    def save_helper(text: str) -> None:
        write(folder, "_base.py", text)
        host.sync()

    with tempfile.TemporaryDirectory() as folder:
        write(folder, "_base.py", "X = 1")
        write(folder, f"p{count}.py", "X = 1")
        for number in range(count):
            write(folder, f"p{number}.py", source(number))
        host = hotplug.Host(folder, group=None, watch=False)
        declare = [host.hookpoint(name=f"hook{number}") for number in range(count)]
        host.hookpoint(name="value")(lambda: None)
        timed("start", host.start)
        assert len(host.status().plugins) == count + 1
        timed("declaring as many hook points", lambda: [each(lambda: None) for each in declare])
        timed("a helper's save", lambda: save_helper("X = 2"))
        timed("a helper's bad save", lambda: save_helper("1 / 0"))
        save_helper("X = 2")
        timed("status", host.status)
        timed("disabling the last", lambda: host.disable(f"p{count}"))
        timed("enabling it", lambda: host.enable(f"p{count}"))
        timed("stop", host.stop)
    return times


def growth(source) -> None:
    """Report the operation that grows most. Those that take under 1 ms count as taking that."""
    large = cpu_times(source, LARGE)  # It comes first, so that the small run has no warmer caches.
    small = {what: max(took, 1e-3) for what, took in cpu_times(source, SMALL).items()}
    worst = max(large, key=lambda what: large[what] / small[what])
    ratio, what = large[worst] / small[worst], source.__name__.replace("_", " ")
    peer = f"{SMALL} plugins {duration(small[worst])}"
    row = (f"{LARGE:,} plugins, {what}: {worst}", duration(large[worst]), peer)
    report(*row, f"{ratio:.0f} times", "about 10", ratio <= 20)
    if "-v" in sys.argv:
        print({what: (duration(small[what]), duration(large[what])) for what in large})


SHAPES = (
    *(independent, sharing_a_helper, with_generators),
    *(chain_of_needs, chain_of_order, own_hook_points),
)

if __name__ == "__main__":
    import logging

    logging.getLogger("hotplug").setLevel(logging.CRITICAL)
    saves("files", "{}.py")
    saves("packages", "{}/__init__.py")
    for shape in SHAPES:
        growth(shape)
