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

HERE = Path(__file__).parent
PATIENCE = 60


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


class Served:
    def __init__(self, folder: Path) -> None:
        self.folder, self.plugins = folder, folder / "plugins"
        self.python = folder / "env" / "bin" / "python"
        self.latest: dict[int, dict] = {}
        self.wrong: list[str] = []
        self.log: deque[str] = deque(maxlen=60)
        self.hears_stderr = True
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
        [site] = (folder / "env" / "lib").glob("python*/site-packages")
        (site / "outer.pth").write_text(f"{sysconfig.get_path('purelib')}\n{HERE.parent}\n")
        shutil.copy(HERE / "program.py", folder)
        (self.plugins / "c").mkdir(parents=True)
        (folder / "home").mkdir(mode=0o555)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("HOTPLUG_", "XDG_"))}
        self.env |= {"HOME": str(folder / "home"), "HOTPLUG_RUNTIME_DIR": str(folder / "run")}

    def start(self) -> None:
        serve = [self.python, "-m", "hotplug", "serve", "program:main"]
        self.process = self.popen(HERE / "obeying_modes.py", *serve, output=subprocess.PIPE)
        for reader in (self._read_reports, self._read_log):
            threading.Thread(target=reader, daemon=True).start()
        self.wait_until(lambda: len(self.latest) == 3, "three processes to start")

    def popen(self, *arguments: str | Path, output: int) -> subprocess.Popen:
        return subprocess.Popen(
            [self.python, *arguments],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            text=True,
            start_new_session=True,
        )

    def status(self) -> list[dict]:
        """The three lasting processes. A forked child may come and go meanwhile."""
        client = self.popen("-m", "hotplug", "status", "--json", output=subprocess.PIPE)
        out, err = client.communicate(timeout=PATIENCE)
        hosts = [
            host for host in json.loads(out or "{}").get("hosts", []) if host["pid"] in self.latest
        ]
        if len(hosts) != 3:
            raise Broken(f"status shows {len(hosts)} of the 3 processes: {err}")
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

    def _read_reports(self) -> None:
        for line in self.process.stdout:
            report = json.loads(line)
            self.wrong += [f"process {report['pid']}: {text}" for text in report["wrong"]]
            if not report.get("child"):
                self.latest[report["pid"]] = report

    def _read_log(self) -> None:
        with self.process.stderr as stream:
            while self.hears_stderr and (line := stream.readline()):
                self.log.append(line.rstrip())
                if "internal error" in line or "Traceback (most" in line:
                    self.wrong.append(line + "".join(stream.readline() for _ in range(24)))
