"""From the start of a save until the program sees it, and what watching costs meanwhile.

Every contender is timed alike: the file is written in place, and the main thread then checks
every 50 µs. In the busy case the other threads note the first new answer themselves.
"""

import contextlib
import importlib
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import jurigged
from watchdog.events import FileSystemEventHandler
from watchdog.observers import Observer

import hotplug

from harness import duration, plugin_source, report


def save(path: Path, number: int, current) -> float:
    began = time.perf_counter()
    path.write_text(plugin_source(number))
    while current() != number:
        assert time.perf_counter() < began + 10, "the save never went live"
        time.sleep(50e-6)
    return time.perf_counter() - began


@contextlib.contextmanager
def hosted(others: int = 0):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.py")
        path.write_text(plugin_source(0))
        for number in range(others):
            Path(folder, f"p{number}.py").write_text(plugin_source(None))
        with hotplug.Host(folder, group=None) as host:
            yield path, host.hookpoint(name="value", firstresult=True)(lambda: None)


@contextlib.contextmanager
def bare_event():
    class Handler(FileSystemEventHandler):
        closes = 0

        def on_closed(self, event):
            self.closes += 1

    with tempfile.TemporaryDirectory() as folder, Observer() as observer:
        observer.schedule(handler := Handler(), folder)
        yield Path(folder, "a.py"), lambda: handler.closes


@contextlib.contextmanager
def jurigging():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "jurigged_plugin.py")
        path.write_text(plugin_source(0))
        sys.path.insert(0, folder)
        module = importlib.import_module(path.stem)
        watcher = jurigged.watch(str(path), logger=lambda event: None)
        yield path, lambda: module.value()
        watcher.stop()


@contextlib.contextmanager
def restarting():
    """`uvicorn --reload` on the smallest application, which says when it has started."""
    with tempfile.TemporaryDirectory() as folder:
        path, started = Path(folder, "a.py"), Path(folder, "started")
        path.write_text(plugin_source(0))
        Path(folder, "hotplug.py").write_text("def hookimpl(function): return function")
        Path(folder, "web.py").write_text(
            "import a, pathlib\nasync def app(scope, receive, send):\n"
            "    pathlib.Path('started').write_text(str(a.value()))"
        )
        started.write_text("")
        command = [sys.executable, "-Bm", "uvicorn", "web:app", "--reload", "--uds", "socket"]
        with subprocess.Popen([*command, "--log-level", "error"], cwd=folder) as server:
            try:
                time.sleep(3)
                yield path, lambda: int(started.read_text() or 0)
            finally:
                server.terminate()


def medians(contenders: list, saves: int, pause: float) -> list[float]:
    with contextlib.ExitStack() as stack:
        pairs = [stack.enter_context(contender) for contender in contenders]
        times: list[list[float]] = [[] for _ in pairs]
        for number in range(1, saves + 1):
            for column, (path, current) in zip(times, pairs, strict=True):
                time.sleep(pause)
                column.append(save(path, number, current))
    return [statistics.median(column) for column in times]


def with_busy_threads(saves: int = 30) -> float:
    first_seen: dict[int, float] = {}
    stop, times = threading.Event(), []
    with hosted() as (path, value):

        def spin() -> None:
            while not stop.is_set():
                first_seen.setdefault(value(), time.perf_counter())

        threads = [threading.Thread(target=spin) for _ in range(4)]
        for thread in threads:
            thread.start()
        for number in range(1, saves + 1):
            time.sleep(0.15)
            with path.open("w") as file:
                file.write(plugin_source(number))
                closing = time.perf_counter()  # until now, the saver was the one who was starved
            while number not in first_seen:
                time.sleep(0.02)
            times.append(first_seen[number] - closing)
        stop.set()
        for thread in threads:
            thread.join()
    return statistics.median(times)


def calls_through_reloads(reloads: int = 300) -> tuple[int, int]:
    """Count all the calls of four threads, and the wrong ones."""
    source = "A = {0}\nimport time; time.sleep(0)\nB = {0}\n" + plugin_source(0)
    source = source.replace("return 0", "return A, B")
    stop, tallies = threading.Event(), [Counter() for _ in range(4)]
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (("a", plugin_source("a")), ("m", source), ("z", plugin_source("z"))):
            Path(folder, f"{name}.py").write_text(text.format(0))
        with hotplug.Host(folder, group=None) as host:
            value = host.hookpoint(name="value", errors="raise")(lambda: None)

            def call(tally: Counter) -> None:
                latest = 0
                while not stop.is_set():
                    try:
                        first, (a, b), last = value()
                        tally[(first, last) == ("a", "z") and a == b >= latest] += 1
                        latest = a
                    except Exception:
                        tally[False] += 1

            threads = [threading.Thread(target=call, args=(tally,)) for tally in tallies]
            for thread in threads:
                thread.start()
            for number in range(1, reloads + 1):
                Path(folder, "m.py").write_text(source.format(number))
                while value()[1][0] != number:
                    time.sleep(0.001)
            stop.set()
            for thread in threads:
                thread.join()
    total = sum(tallies, Counter())
    return total.total(), total[False]


def idle_share(seconds: float = 10) -> float:
    with hosted(others=99):
        time.sleep(2.5)
        began = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - began) / seconds


def main() -> None:
    one, event, many = medians([hosted(), bare_event(), hosted(999)], saves=150, pause=0.01)
    [peer] = medians([jurigging()], saves=20, pause=0.1)
    busy = with_busy_threads()
    what, theirs = "save to live", f"jurigged {duration(peer)}"
    report(what, duration(one), theirs, f"{peer / one:.0f} times faster", "10", peer >= 10 * one)
    [restart] = medians([restarting()], saves=10, pause=1)
    figure = f"{restart / one:.0f} times faster"
    report(what, duration(one), f"uvicorn --reload {duration(restart)}", figure, "", True)
    bare = f"bare watchdog event {duration(event)}"
    report(what, duration(one), bare, f"{one / event:.2f} times", "at most 2", one <= 2 * event)
    alone, figure = f"one plugin {duration(one)}", f"{many / one:.1f} times"
    report(f"{what}, 1,000 plugins", duration(many), alone, figure, "at most 4", many <= 4 * one)
    figure = f"{peer / busy:.1f} times faster"
    report(f"{what}, 4 busy threads", duration(busy), f"idle {theirs}", figure, "1", busy < peer)
    calls, wrong = calls_through_reloads()
    report("4 threads, 300 reloads", f"{calls:,} calls", "", f"{wrong} wrong", "0", not wrong)
    idle = idle_share()
    report("idle, 100 plugins", "", "", f"{idle:.2%} of a core", "under 0.5%", idle < 0.005)


if __name__ == "__main__":
    main()
