"""The time that `hotplug status` takes, beside a Python that only imports what it prints with."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import duration, median_time, plugin_source, report

HOTPLUG = [sys.executable, "-m", "hotplug"]
FLOOR = [sys.executable, "-c", "import click, rich.table"]
PROCESSES, PLUGINS, ROUNDS = 3, 5, 40
MANY = 10_000
APP = """
import os, time, hotplug

@hotplug.hookpoint
def value(): ...

def main():
    all(os.fork() for _ in range({children}))
    time.sleep(600)
"""


def wait_for(processes: int, plugins: int) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        listed = subprocess.run([*HOTPLUG, "status", "--json"], capture_output=True).stdout
        hosts = json.loads(listed)["hosts"] if listed else []
        if [len(host["plugins"]) for host in hosts] == [plugins] * processes:
            return
    raise SystemExit("the program's workers never showed in `hotplug status`")


def once(command: list[str]) -> float:
    return median_time(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), 1)


@contextlib.contextmanager
def serving(folder: Path, processes: int, plugins: int) -> Iterator[None]:
    (folder / "plugins").mkdir(parents=True)
    (folder / "app.py").write_text(APP.format(children=processes - 1))
    for number in range(plugins):
        (folder / f"plugins/p{number}.py").write_text(plugin_source(number))
    program = subprocess.Popen(
        [*HOTPLUG, "serve", "app:main"], cwd=folder, stderr=subprocess.DEVNULL, process_group=0
    )
    try:
        wait_for(processes, plugins)
        yield
    finally:
        os.killpg(program.pid, signal.SIGKILL)
        program.wait()


def few_plugins(folder: Path) -> None:
    with serving(folder, PROCESSES, PLUGINS):
        rounds = [(once([*HOTPLUG, "status"]), once(FLOOR)) for _ in range(ROUNDS)]
    ours, floor = map(min, zip(*rounds, strict=True))
    report(
        f"`hotplug status`, {PLUGINS} plugins in {PROCESSES} processes",
        duration(ours),
        f"importing click and rich.table: {duration(floor)}",
        f"{ours / floor:.2f} times",
        "1.5 times",
        ours <= 1.5 * floor,
    )


def many_plugins(folder: Path) -> None:
    with serving(folder, 1, MANY):
        command = [*HOTPLUG, "status"]
        rounds = [(once(command), once([*command, "--json"])) for _ in range(3)]
    table, as_json = map(min, zip(*rounds, strict=True))
    what, peer = f"`hotplug status`, {MANY:,} plugins", f"with --json: {duration(as_json)}"
    report(what, duration(table), peer, "", "under 2 s", max(table, as_json) < 2)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["HOTPLUG_RUNTIME_DIR"] = str(folder / "run")
        # As in an installed package, the byte code is there.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        few_plugins(folder / "few")
        many_plugins(folder / "many")


if __name__ == "__main__":
    main()
