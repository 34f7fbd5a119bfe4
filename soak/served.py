"""Starts the soak's program in a scratch environment, and gathers what its processes say."""

import contextlib
import json
import mmap
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sources import SECRET

HERE = Path(__file__).parent
PATIENCE = 60
_SETTINGS = """
[tool.hotplug]
name = "soak"
canary = "25%"
trial-calls = 6
trial-slowdown = inf
state-dir = "state"
metrics = true
patch = ["own"]
load-timeout = 15
"""
"""Trials are short, so that most end before the next save. On a busy machine times are noise."""


class Broken(Exception):
    """A promise was not kept."""


class Held(NamedTuple):
    """What a process holds."""

    resident: float
    """Megabytes, with the gaps that the allocator has not given back."""
    heap: float
    """Megabytes in use, of large objects and C's own."""
    blocks: float
    """Of Python's allocator: about one for each object."""
    threads: float
    descriptors: float

    def __str__(self) -> str:
        return (
            f"{self.resident:4.1f} MB resident, {self.heap:4.1f} MB of heap, "
            f"{self.blocks:,.0f} blocks, {self.threads:g} threads, {self.descriptors:g} descriptors"
        )


def prepare(folder: Path) -> None:
    """Make the scratch environment, and put the program in it."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    [site] = (folder / "env" / "lib").glob("python*/site-packages")
    (site / "outer.pth").write_text(f"{sysconfig.get_path('purelib')}\n{HERE.parent}\n")
    for name in ("program.py", "checker.py"):
        shutil.copy(HERE / name, folder)
    (folder / "pyproject.toml").write_text(_SETTINGS)
    (folder / "home").mkdir(mode=0o555)


class Served:
    """One run of the program. Runs share all their files, except the runtime folder."""

    def __init__(self, folder: Path, function: str, processes: int) -> None:
        self.folder, self.plugins = folder, folder / "plugins"
        self.python = folder / "env" / "bin" / "python"
        self._function, self._processes = function, processes
        self.latest: dict[int, dict] = {}
        self.wrong: list[str] = []
        self.log: deque[str] = deque(maxlen=150)
        self.hears_stderr = True
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("HOTPLUG_", "XDG_"))}
        # Each of glibc's arenas stays as large as it has ever been, which would hide a leak.
        self.env.setdefault("MALLOC_ARENA_MAX", "1")
        # Each thread's cache of freed blocks counts as in use, and fills for a long time.
        self.env.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
        self.env |= {"HOME": str(folder / "home"), "HOTPLUG_RUNTIME_DIR": str(folder / function)}

    def start(self) -> None:
        serve = [self.python, "-m", "hotplug", "serve", f"program:{self._function}"]
        self.latest, self.process = {}, self.popen(HERE / "obeying_modes.py", *serve)
        self._readers = [threading.Thread(target=it) for it in (self._read_reports, self._read_log)]
        for reader in self._readers:
            reader.start()
        self.wait_until(lambda: len(self.latest) == self._processes, "the processes to start")

    def popen(self, *arguments: str | Path) -> subprocess.Popen:
        return subprocess.Popen(
            [self.python, *arguments],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def status(self) -> list[dict]:
        """The lasting processes. A forked child may come and go meanwhile."""
        client = self.popen("-m", "hotplug", "status", "--json")
        out, err = client.communicate(timeout=PATIENCE)
        hosts = [
            host for host in json.loads(out or "{}").get("hosts", []) if host["pid"] in self.latest
        ]
        if len(hosts) != self._processes:
            raise Broken(f"status shows {len(hosts)} of the {self._processes} processes: {err}")
        return hosts

    def check(self) -> None:
        if self.wrong:
            raise Broken(self.wrong[0])
        if self.process.poll() is not None:
            raise Broken(f"the program ended with {self.process.returncode}")

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            self.check()
            if time.monotonic() > deadline:
                raise Broken(f"waited {PATIENCE} s for {what}; the processes say {self.latest}")
            time.sleep(0.05)

    def calls(self) -> dict[tuple[int, str], int]:
        reports = self.latest.copy().items()
        return {(pid, key): n for pid, report in reports for key, n in report["calls"].items()}

    def events(self, *kinds: str) -> int:
        """How many events of these kinds the lasting processes have had in all."""
        return sum(each["events"].get(kind, 0) for each in self.latest.values() for kind in kinds)

    def shows(self, stamps: dict[str, int]) -> bool:
        return all(report["seen"] == stamps for report in self.latest.values())

    def holdings(self) -> dict[int, Held]:
        return {
            pid: Held(
                int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6,
                *report["in_use"],
                len(os.listdir(f"/proc/{pid}/task")),
                len(os.listdir(f"/proc/{pid}/fd")),
            )
            for pid, report in self.latest.items()
        }

    def stop(self) -> None:
        os.killpg(self.process.pid, signal.SIGTERM)
        try:
            if (code := self.process.wait(PATIENCE)) != -signal.SIGTERM:
                raise Broken(f"SIGTERM ended the program with {code}")
        except subprocess.TimeoutExpired:
            raise Broken("SIGTERM did not end the program") from None

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, AttributeError):
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            for reader in self._readers:
                reader.join()

    def _read_reports(self) -> None:
        for line in self.process.stdout:
            report = json.loads(line)
            self.wrong += [f"process {report['pid']}: {text}" for text in report["wrong"]]
            if not report.get("child"):
                self.latest[report["pid"]] = report

    def _read_log(self) -> None:
        with self.process.stderr as stream:
            while self.hears_stderr and (line := stream.readline()):
                if not line.startswith("hotplug: follower"):
                    self.log.append(line.rstrip())
                if any(text in line for text in ("internal error", "Traceback (most", SECRET)):
                    self.wrong.append(line + "".join(stream.readline() for _ in range(24)))
