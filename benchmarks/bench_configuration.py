"""From the start of a save until the program sees it: code, configuration, data and a secret.

All four are files of the same plugin, so each save runs the same code again. They are saved in
turn, in one run, and timed as in `bench_reloads.py`.
"""

import statistics
import tempfile
import time
from pathlib import Path

import hotplug

from harness import duration, report

PLUGIN = """
from dataclasses import dataclass
import hotplug

@dataclass(frozen=True)
class Limits:
    api_key: hotplug.Secret
    max_amount: int = 500

limits = hotplug.config(Limits)
rate = int(hotplug.read_text("rate.txt"))

@hotplug.hookimpl
def value():
    return {}, limits.max_amount, rate, int(limits.api_key.reveal())
"""
FILES = {
    "code": ("plugins/fraud.py", PLUGIN),
    "configuration": ("plugins/fraud.toml", "api_key.file = '../key'\nmax_amount = {}"),
    "a data file": ("plugins/rate.txt", "{}"),
    "a secret's file": ("key", "{}"),
}


def medians(saves: int = 200) -> list[float]:
    times: list[list[float]] = [[] for _ in FILES]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "plugins").mkdir()
        for name, text in FILES.values():
            Path(folder, name).write_text(text.format(0))
        with hotplug.Host(Path(folder, "plugins"), group=None) as host:
            value = host.hookpoint(name="value", firstresult=True)(lambda: None)
            for number in range(1, saves + 1):
                for position, (name, text) in enumerate(FILES.values()):
                    time.sleep(0.02)
                    began = time.perf_counter()
                    Path(folder, name).write_text(text.format(number))
                    while value()[position] != number:
                        assert time.perf_counter() < began + 10, "the save never went live"
                        time.sleep(50e-6)
                    times[position].append(time.perf_counter() - began)
    return [statistics.median(column) for column in times]


def main() -> None:
    code, *others = medians()
    for what, seconds in zip(list(FILES)[1:], others, strict=True):
        peer, ratio = f"an edit of code {duration(code)}", seconds / code
        figure = f"{ratio:.2f} times"
        report(f"an edit of {what}", duration(seconds), peer, figure, "at most 1.1", ratio <= 1.1)


if __name__ == "__main__":
    main()
