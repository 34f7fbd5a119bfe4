"""Bad and good saves on trial, with a share of 10%, on two gunicorn workers under wrk."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from harness import report

APP = """
import os, hotplug

@hotplug.hookpoint(errors="raise")
def check(): ...

@hotplug.hookpoint(errors="raise", pure=True)
def score(): ...

@hotplug.hookpoint
def version(): ...

def api(environ, respond):
    try:
        with hotplug.pinned():
            is_whole = (score if environ["PATH_INFO"] == "/pure" else check)() == version()
    except KeyError:
        is_whole = False
    respond("200 OK" if is_whole else "500 Failed", [("Content-Length", "0")])
    return []
"""
PLUGIN = """
import os, random, time, hotplug

calls = os.open("calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
hotplug.on_unload(lambda: os.close(calls))

def answer():
    os.write(calls, b"{number} ")
    {body}
    return {number}

@hotplug.hookimpl
def check(): return answer()

@hotplug.hookimpl
def score(): return answer()

@hotplug.hookimpl
def version(): return {number}
"""
GOOD = "time.sleep(0.002)"
RAISING = "time.sleep(0.002); random.random() < {} and {{}}['country']"
HANGING = "while os.path.exists('hang'): time.sleep(0.1)"
OUTAGE = "time.sleep(0.002); os.path.exists('outage') and {}['country']"
HOTPLUG = [sys.executable, "-m", "hotplug"]


class Site:
    """The server's folder and address. Each save has a number, which its calls write down."""

    def __init__(self, folder: Path, port: int) -> None:
        self.folder, self.url, self.numbers = folder, f"http://127.0.0.1:{port}", itertools.count()
        self.failed = 0

    def save(self, body: str) -> int:
        number, temporary = next(self.numbers), self.folder / "next"
        temporary.write_text(PLUGIN.format(number=number, body=body))
        temporary.replace(self.folder / "plugins/fraud.py")
        return number

    def command(self, *arguments: str) -> bool:
        done = subprocess.run([*HOTPLUG, *arguments], cwd=self.folder, capture_output=True)
        assert done.returncode in (0, 1), done.stderr
        return done.returncode == 0

    def serve(self, body: str) -> None:
        self.save(body)
        assert self.command("reload") and self.command("promote", "fraud")

    def try_out(self, body: str) -> tuple[bool, int]:
        """Save, and return whether it was rejected, and after how many of its calls."""
        number = self.save(body)
        is_rejected = not self.command("reload", "--wait")
        return is_rejected, (self.folder / "calls").read_text().split().count(str(number))

    @contextlib.contextmanager
    def loaded(self, path: str = "/") -> Iterator[None]:
        """Afterwards, `failed` is the number of requests that failed or were lost."""
        line = ["wrk", "-t1", "-c16", "-d1h", "--timeout", "30s", self.url + path]
        with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as wrk:
            try:
                time.sleep(0.5)
                yield
            finally:
                wrk.send_signal(signal.SIGINT)
            text = wrk.communicate()[0]
        assert "requests in" in text, text
        faults = re.findall(r"(?:responses:|connect|read|write|timeout) (\d+)", text)
        self.failed = sum(map(int, faults))


def bad(site: Site, what: str, body: str, counted: str, limit: int, path: str = "/") -> None:
    outcomes = []
    for _ in range(REPEATS):
        (site.folder / "hang").touch()
        with site.loaded(path):
            is_rejected, calls = site.try_out(body)
            (site.folder / "hang").unlink()
        if not is_rejected:
            assert site.command("rollback", "fraud")
        outcomes.append((is_rejected, calls if counted == "calls" else site.failed))
    rejected, counts = sum(each[0] for each in outcomes), [each[1] for each in outcomes]
    figure, ours = f"{min(counts)} to {max(counts)} {counted}", f"{rejected} of {REPEATS} rejected"
    is_met = rejected == REPEATS and max(counts) <= limit
    report(f"gunicorn, a save that {what}", ours, "", figure, str(limit), is_met)


def sound(site: Site, what: str, body: str) -> None:
    site.serve(body)
    with site.loaded():
        rejected = sum(site.try_out(body)[0] for _ in range(REPEATS))
    is_met = not rejected and (body != GOOD or not site.failed)
    figure = f"{site.failed} requests lost or mixed" if body == GOOD else ""
    ours = f"{rejected} of {REPEATS} rejected"
    report(f"gunicorn, a save that {what}", ours, "", figure, "0", is_met)


def outage(site: Site) -> None:
    site.serve(OUTAGE)
    rejected = 0
    with site.loaded():
        for _ in range(REPEATS):
            site.save(OUTAGE)
            time.sleep(0.2)
            (site.folder / "outage").touch()
            time.sleep(0.5)
            (site.folder / "outage").unlink()
            rejected += not site.command("reload", "--wait")
    assert site.failed
    what, ours = "gunicorn, an outage of both sides", f"{rejected} of {REPEATS} rejected"
    report(what, ours, "", "", "0", not rejected)


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[Site]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (folder / "app.py").write_text(APP)
    (folder / "plugins").mkdir()
    (site := Site(folder, port)).save(GOOD)
    options = f"app:api --workers 2 --threads 16 --bind 127.0.0.1:{port} --no-control-socket"
    line = [*HOTPLUG, "serve", "--canary", "10%", "-m", "gunicorn", "--", *options.split()]
    with open(folder / "log", "w") as log, subprocess.Popen(line, cwd=folder, stderr=log) as server:
        try:
            while (folder / "log").read_text().count("Booting worker") < 2:
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.1)
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(site.url).close()
            yield site
        finally:
            server.terminate()


REPEATS = int(sys.argv[1]) if sys.argv[1:] else 10

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as runtime, tempfile.TemporaryDirectory() as root:
        os.environ["HOTPLUG_RUNTIME_DIR"] = runtime
        with serving(Path(root)) as site:
            raising = RAISING.format(0.3)
            bad(site, "raises on 30% of calls", raising, "failed requests", 10)
            bad(site, "does so on a pure hook point", raising, "failed requests", 0, "/pure")
            bad(site, "is 10 times slower", "time.sleep(0.02)", "calls", 50)
            bad(site, "hangs", HANGING, "calls", 10)
            sound(site, "is good", GOOD)
            sound(site, "is as flaky as the serving code (5%)", RAISING.format(0.05))
            outage(site)
