"""What the tests of commands and workers share."""

import json
import os
from pathlib import Path

from click.testing import CliRunner

from hotplug.cli.main import commands
from hotplug.control import client

from support.common import wait_until

HOOKS = """
import hotplug

@hotplug.hookpoint
def greet(name: str = "world") -> str | None:
    "Say hello."
"""
APP = HOOKS + "def main():\n    import time\n    print('running')\n    time.sleep(600)\n"


def command(*arguments):
    """Run a command in this process. The result has `stdout`, `stderr` and `exit_code`."""
    # Before click 8.2, the two streams were kept apart only on request.
    runner = CliRunner(mix_stderr=False) if hasattr(CliRunner(), "mix_stderr") else CliRunner()
    return runner.invoke(commands, list(map(str, arguments)), catch_exceptions=False)


def hosts(*arguments):
    result = command("status", "--json", *arguments)
    return json.loads(result.stdout)["hosts"] if result.stdout else []


def processes(count, explain=None):
    """Wait until the only program has this many processes, and return their pids."""

    def pids():
        found = [[worker.pid for worker in each.workers] for each in client.programs()]
        return len(found) == 1 and len(found[0]) == count and found[0]

    return wait_until(pids, 60, lambda: f"{client.programs()}\n{explain() if explain else ''}")


def runtime_files():
    return sorted(path.name for path in Path(os.environ["HOTPLUG_RUNTIME_DIR"]).iterdir())
