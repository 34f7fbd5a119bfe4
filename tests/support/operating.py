"""What the tests of commands and workers share."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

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
_IS_OLD_CLICK = hasattr(CliRunner(), "mix_stderr")


class _RunnerBefore82(CliRunner):
    """Gives each stream by itself and both as `output`, as click does since 8.2."""

    def invoke(self, *arguments, **options):
        result = super().invoke(*arguments, **options)
        streams = {"stdout": result.stdout, "stderr": result.stderr}
        return SimpleNamespace(**vars(result), **streams, output=result.stdout + result.stderr)


def command(*arguments):
    """Run a command in this process. The result has `stdout`, `stderr` and `exit_code`."""
    runner = _RunnerBefore82(mix_stderr=False) if _IS_OLD_CLICK else CliRunner()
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
