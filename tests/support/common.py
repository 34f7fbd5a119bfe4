"""What the tests share: waiting on conditions, plugin sources, and real `hotplug` processes."""

import contextlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

from hotplug.concurrency.threads import has_gil

ROOT = Path(__file__).parents[2]
HOTPLUG = [sys.executable, "-m", "hotplug"]
DEADLINE = 20


def wait_until(condition, seconds=DEADLINE, explain=None):
    """Return the condition's first true value, or fail at the deadline."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out; {explain() if explain else ''}"
        time.sleep(0.005)
    return value


def stays(condition, seconds=0.4):
    """Show that something does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.01)


def needs(package):
    """Without importing it: gevent, once imported, changes how hotplug starts threads."""
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} has no build for this Python")


def needs_gil():
    if not has_gil():
        pytest.skip("the manual promises this only while the GIL is on")


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def answering(result, above=""):
    """A plugin whose `greet` returns the expression `result`."""
    above = textwrap.dedent(above).strip()
    return f"{above}\nfrom hotplug import *\n@hookimpl\ndef greet(name):\n    return {result}\n"


def saying(text, above=""):
    return answering(repr(text), above)


def declare_greet(host, **options):
    @host.hookpoint(**options)
    def greet(name="world"): ...

    return greet


def plugin(host, name):
    return host.status().plugin(name)


def states(host):
    return {each.name: each.state for each in host.status().plugins}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextlib.contextmanager
def hammering(call, threads=1):
    """Call in a loop on other threads. Yields the set of results, and of errors, as `repr`s."""
    seen, stop = set(), threading.Event()

    def work():
        while not stop.is_set():
            try:
                seen.add(repr(call()))
            except Exception as error:
                seen.add(repr(error))
            time.sleep(0)

    workers = [threading.Thread(target=work, daemon=True) for _ in range(threads)]
    for worker in workers:
        worker.start()
    try:
        wait_until(lambda: seen)
        yield seen
    finally:
        stop.set()
        for worker in workers:
            worker.join()


def run(*arguments, cwd, env=None, command=HOTPLUG, **options):
    """Run `hotplug` to its end."""
    return subprocess.run(
        [*command, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=90,
        **options,
    )


class Process:
    """A running command in a process group of its own, whose output can be waited for."""

    def __init__(self, command, cwd, env=None):
        self.popen = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.pid = self.popen.pid
        self.out, self.err = [], []
        self._readers = [
            threading.Thread(target=self._read, args=pair, daemon=True)
            for pair in ((self.popen.stdout, self.out), (self.popen.stderr, self.err))
        ]
        for reader in self._readers:
            reader.start()

    @staticmethod
    def _read(stream, lines):
        for line in stream:
            lines.append(line.rstrip("\n"))

    @property
    def stdout(self):
        return "\n".join(self.out)

    @property
    def stderr(self):
        return "\n".join(self.err)

    def explain(self):
        return f"stdout: {self.out[-5:]}\nstderr:\n{self.stderr}"

    def prints(self, text, seconds=DEADLINE):
        """Wait until the latest line of stdout has `text`."""
        wait_until(lambda: self.out and text in self.out[-1], seconds, self.explain)

    def has_printed(self, text, seconds=DEADLINE):
        wait_until(lambda: text in self.stdout, seconds, self.explain)

    def logs(self, text, seconds=DEADLINE):
        wait_until(lambda: text in self.stderr, seconds, self.explain)

    def wait(self):
        code = self.popen.wait(DEADLINE)
        for reader in self._readers:
            reader.join(DEADLINE)
        return code

    def end(self, number=signal.SIGTERM):
        self.popen.send_signal(number)
        return self.wait()

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        for stream in (self.popen.stdin, self.popen.stdout, self.popen.stderr):
            with contextlib.suppress(BrokenPipeError):
                stream.close()
