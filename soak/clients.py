"""The commands that the soak gives the running program."""

import random
import subprocess
import sys

from editor import done
from served import PATIENCE, Broken, Served
from sources import SECRET

_COMMANDS = (
    ["profile", "-d", "1", "-o", "profiles"],
    ["profile", "-d", "1", "--mode", "cpu", "-f", "chrome", "-o", "profiles"],
    ["trace", "program:work", "-d", "1", "--args"],
    ["trace", "answer", "-d", "1", "--lines"],
    ["top", "-d", "1"],
    ["stacks"],
    ["events"],
    ["history", "a", "--diff"],
    ["status", "configured", "--json"],
)
_MEMORY = ["memory", "-d", "1"]
_MEMORY_LEAKS = sys.version_info < (3, 13)
"""There tracemalloc itself leaks each stack that it has seen, which would hide a leak of ours."""
_COUNTERS = ("_total", "_bucket", "_count", "_sum")


def visit(served: Served, chance: random.Random, must_succeed: bool, is_measured: bool) -> None:
    """Run one client, and perhaps kill it halfway."""
    command = chance.choice(_COMMANDS if is_measured and _MEMORY_LEAKS else [*_COMMANDS, _MEMORY])
    client = served.popen("-m", "hotplug", *command)
    is_doomed = chance.random() < 0.5
    try:
        out, err = client.communicate(timeout=chance.uniform(0.4, 1.6) if is_doomed else PATIENCE)
    except subprocess.TimeoutExpired:
        client.kill()
        client.communicate()
        done["killed client"] += 1
        if not is_doomed:
            raise Broken(f"hotplug {command[0]} hung") from None
        return
    done["client"] += 1
    is_too_soon = "is attached: " in err  # a killed client's instrument is still detaching
    may_fail = not must_succeed or is_too_soon or command[0] == "status"
    if "Traceback" in err or (client.returncode and not may_fail):
        raise Broken(f"hotplug {' '.join(command)} failed: {err}")
    if SECRET in out + err:
        raise Broken(f"hotplug {' '.join(command)} showed a secret")


class Scraper:
    """Reads the metrics, and sees that no counter falls."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._counters: dict[str, float] = {}

    def scrape(self, must_succeed: bool) -> None:
        client = self._served.popen("-m", "hotplug", "metrics")
        out, err = client.communicate(timeout=PATIENCE)
        if "Traceback" in err or (must_succeed and client.returncode):
            raise Broken(f"hotplug metrics failed: {err}")
        if client.returncode:
            return
        samples = (line.rsplit(" ", 1) for line in out.splitlines() if line.startswith("hotplug_"))
        now = {key: float(n) for key, n in samples if key.partition("{")[0].endswith(_COUNTERS)}
        if not now:
            raise Broken(f"the metrics have no counters: {out}")
        for key, before in self._counters.items():
            if now.get(key, 0) < before:
                raise Broken(f"{key} fell from {before} to {now.get(key)}")
        self._counters = now
        done["scrape"] += 1
