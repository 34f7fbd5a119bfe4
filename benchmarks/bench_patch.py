"""Saves to the program's own code, in a project of 1,000 modules that are all imported.

Each contender runs the same application. The edited function is in one of the modules, and the
clock runs from the start of the save until the application has the new answer.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import hotplug

from harness import duration, report

MODULES = 1000
FUNCTION = (
    "def price{0}(items, rate=0.2):\n    return sum(item * rate for item in items) + {0}\n\n\n"
)
IMPORTS = "".join(f"import shop.part{n // 50}.module{n}\n" for n in range(MODULES))
EDITED = "shop/part10/module500.py"
ANSWER = "shop.part10.module500.answer()"
SAVER = f"""{IMPORTS}
import pathlib, statistics, time

def main():
    path, times = pathlib.Path("{EDITED}"), []
    text = path.read_text()
    time.sleep(2.5)
    for number in range(1, 21):
        time.sleep(0.15)
        began = time.perf_counter()
        path.write_text(text.replace("return 0, ", f"return {{number}}, "))
        while {ANSWER}[0] != number:
            assert time.perf_counter() < began + 20, "the save never went live"
            time.sleep(50e-6)
        times.append(time.perf_counter() - began)
    path.write_text(text)
    print(statistics.median(times))

if __name__ == "__main__":
    main()
"""
WEB = f"""{IMPORTS}
import pathlib

async def app(scope, receive, send):
    pathlib.Path("started").write_text(str({ANSWER}[1]))
"""


@contextlib.contextmanager
def project():
    body = "".join(FUNCTION.format(number) for number in range(10))
    body += "class Cart:\n    size = 0\n\n\ndef answer():\n    return 0, Cart.size\n"
    with tempfile.TemporaryDirectory() as name:
        for number in range(MODULES):
            path = Path(name, f"shop/part{number // 50}/module{number}.py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(body)
        Path(name, "saver.py").write_text(SAVER)
        Path(name, "web.py").write_text(WEB)
        time.sleep(0.05)
        subprocess.run([sys.executable, "-m", "compileall", "-q", name], check=True)
        yield Path(name)


def save_to_live(folder: Path, *command: str) -> float:
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return float(done.stdout.split()[-1])


def restart(folder: Path, *command: str) -> float:
    """Change a class's field, which neither contender can apply in place."""
    path, started, times = folder / EDITED, folder / "started", []
    text = path.read_text()

    def wait_for(number: int) -> None:
        deadline = time.monotonic() + 60
        while started.read_text() != str(number):
            assert time.monotonic() < deadline, "the program never started"
            time.sleep(0.002)

    started.write_text("")
    words = [sys.executable, "-m", *command, "web:app", "--uds", "socket"]
    with subprocess.Popen(
        words, cwd=folder, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as server:
        try:
            wait_for(0)
            for number in range(1, 6):
                time.sleep(1.1)  # Python would take a save in the same second for the old one.
                began = time.perf_counter()
                path.write_text(text.replace("size = 0", f"size = {number}"))
                wait_for(number)
                times.append(time.perf_counter() - began)
        finally:
            server.terminate()
    path.write_text(text)
    return statistics.median(times)


def calls() -> list[float]:
    """Time a patched function beside the same source, freshly imported."""
    with tempfile.TemporaryDirectory() as name:
        sys.path.insert(0, name)
        Path(name, "plugins").mkdir()
        Path(name, "patched.py").write_text("def f(n):\n    return n\n")
        with hotplug.Host(Path(name, "plugins"), patch=[name], group=None) as host:
            patched = __import__("patched").f
            for module in ("patched", "fresh"):
                Path(name, f"{module}.py").write_text("def f(n):\n    return n + 1\n")
            host.sync()
            fresh = __import__("fresh").f
            assert patched(1) == fresh(1) == 2
    timers = [timeit.Timer("f(1)", globals={"f": f}) for f in (patched, fresh)]
    rounds = [[timer.timeit(2000) / 2000 for timer in timers] for _ in range(2000)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each restart would compile everything.
    with project() as folder:
        ours = save_to_live(folder, "hotplug", "serve", "saver:main", "--patch", ".")
        peer = save_to_live(folder, "jurigged", "saver.py")
        dev = restart(folder, "hotplug", "dev", "-m", "uvicorn", "--")
        reload = restart(folder, "uvicorn", "--reload")
    for name, theirs, target in (("jurigged", peer, 10), ("uvicorn --reload", reload, 50)):
        figure, beside = f"{theirs / ours:.0f} times faster", f"{name} {duration(theirs)}"
        report("save to live", duration(ours), beside, figure, str(target), theirs >= target * ours)
    beside, figure = f"uvicorn --reload {duration(reload)}", f"{dev / reload:.2f} times"
    report("a restart by dev", duration(dev), beside, figure, "at most 1", dev <= reload)
    patched, fresh = calls()
    beside, figure = f"fresh import {duration(fresh)}", f"{patched / fresh:.2f} times"
    report("a patched call", duration(patched), beside, figure, "1", patched < fresh * 1.05)


if __name__ == "__main__":
    main()
