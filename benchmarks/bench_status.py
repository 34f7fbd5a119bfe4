"""The time that `hotplug status` takes, beside a Python that only imports what it prints with."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import duration, median_time, plugin_source, report

HOTPLUG = [sys.executable, "-m", "hotplug"]
FLOOR = [sys.executable, "-c", "import click, rich.table"]
PROCESSES, PLUGINS, ROUNDS = 3, 5, 40
APP = f"""
import os, time, hotplug

@hotplug.hookpoint
def value(): ...

def main():
    all(os.fork() for _ in range({PROCESSES - 1}))
    time.sleep(600)
"""


def wait_for_workers() -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        listed = subprocess.run([*HOTPLUG, "status", "--json"], capture_output=True).stdout
        if listed and len(json.loads(listed)["hosts"]) == PROCESSES:
            return
    raise SystemExit("the program's workers never showed in `hotplug status`")


def once(command: list[str]) -> float:
    return median_time(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["HOTPLUG_RUNTIME_DIR"] = str(folder / "run")
        # As in an installed package, the byte code is there.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        (folder / "app.py").write_text(APP)
        (folder / "plugins").mkdir()
        for number in range(PLUGINS):
            (folder / f"plugins/p{number}.py").write_text(plugin_source(number))
        program = subprocess.Popen(
            [*HOTPLUG, "serve", "app:main"], cwd=folder, stderr=subprocess.DEVNULL, process_group=0
        )
        try:
            wait_for_workers()
            rounds = [(once([*HOTPLUG, "status"]), once(FLOOR)) for _ in range(ROUNDS)]
        finally:
            os.killpg(program.pid, signal.SIGKILL)
            program.wait()
    ours, floor = map(min, zip(*rounds, strict=True))
    report(
        f"`hotplug status`, {PLUGINS} plugins in {PROCESSES} processes",
        duration(ours),
        f"importing click and rich.table: {duration(floor)}",
        f"{ours / floor:.2f} times",
        "1.5 times",
        ours <= 1.5 * floor,
    )


if __name__ == "__main__":
    main()
