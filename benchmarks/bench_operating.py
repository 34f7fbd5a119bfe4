"""Reloading under load in gunicorn's workers."""

import contextlib
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

from harness import plugin_source, report

HOTPLUG = [sys.executable, "-m", "hotplug"]
RELOADS, RATE, SLICE = 100, 5, 2
"""Slices of this many seconds, with and without reloads, take turns so that noise hits both."""
WSGI = """
def wsgi(environ, respond):
    body = str(value()).encode()
    respond("200 OK" if "v" in body.decode() else "500 No Plugin", [])
    return [body]
"""
HOT = "import hotplug\n@hotplug.hookpoint\ndef value(): ...\n" + WSGI
PLAIN = "from plugins.answer import value\n" + WSGI


class Load(NamedTuple):
    rate: float
    lost: int


@contextlib.contextmanager
def serving(folder: Path, before: list[str], after: list[str]):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    command = [*before, "web:wsgi", "-w2", "-b", address, "--no-control-socket", *after]
    server = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL, process_group=0)
    try:
        wait_for(f"http://{address}/", "v0")
        yield f"http://{address}/"
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def wait_for(url: str, text: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), direct.open(url, timeout=5) as reply:
            if text in reply.read().decode():
                return
        time.sleep(0.05)
    raise SystemExit(f"{url} never answered {text}")


def save(folder: Path, version: int) -> None:
    draft = folder / "plugins/.draft"
    draft.write_text(plugin_source(f"v{version}"))
    draft.rename(folder / "plugins/answer.py")


def under_load(url: str, folder: Path, versions: range) -> Load:
    wrk = subprocess.Popen(["wrk", "-t1", "-c8", f"-d{SLICE}s", url], stdout=subprocess.PIPE)
    began = time.monotonic()
    for index, version in enumerate(versions):
        time.sleep(max(began + (index + 0.25) / RATE - time.monotonic(), 0))
        save(folder, version)
    text = wrk.communicate()[0].decode()
    faults = " ".join(re.findall(r"(?:Socket errors|Non-2xx or 3xx responses):(.*)", text))
    rate = float(re.findall(r"Requests/sec:\s*(\S+)", text)[0])
    return Load(rate, sum(map(int, re.findall(r"\d+", faults))))


def reloading(url: str, folder: Path, rest: float) -> tuple[float, float, int]:
    """The steady rate, the share of it that reloads cost, and the requests lost."""
    pairs = []
    for first in range(1, RELOADS, RATE * SLICE):
        steady = under_load(url, folder, range(0))
        pairs.append((steady, under_load(url, folder, range(first, first + RATE * SLICE))))
        wait_for(url, f"v{first + RATE * SLICE - 1}")
        time.sleep(rest)
    cost = 1 - statistics.median(busy.rate / steady.rate for steady, busy in pairs)
    return statistics.median(s.rate for s, _ in pairs), cost, sum(busy.lost for _, busy in pairs)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["HOTPLUG_RUNTIME_DIR"] = str(folder / "run")
        (folder / "plugins").mkdir()
        save(folder, 0)
        (folder / "web.py").write_text(HOT)
        with serving(folder, [*HOTPLUG, "serve", "-m", "gunicorn", "--"], []) as url:
            rate, cost, lost = reloading(url, folder, rest=0)
        save(folder, 0)
        (folder / "web.py").write_text(PLAIN)
        with serving(folder, [sys.executable, "-m", "gunicorn"], ["--reload"]) as url:
            its_rate, its_cost, its_lost = reloading(url, folder, rest=2)  # for its last restart
    what = f"{RELOADS} reloads at {RATE} a second, 2 gunicorn workers"
    peer = "`gunicorn --reload`"
    report(f"{what}: requests lost", str(lost), f"{peer}: {its_lost}", str(lost), "0", not lost)
    report(
        f"{what}: throughput lost",
        f"{cost:.1%} of {rate:,.0f} a second",
        f"{peer}: {its_cost:.1%} of {its_rate:,.0f}",
        f"{cost:.1%}",
        "under 5%",
        cost < 0.05,
    )


if __name__ == "__main__":
    main()
