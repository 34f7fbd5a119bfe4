import sys
import textwrap

import pytest

from support.common import wait_until, write
from support.operating import HOOKS
from support.workers import PRELUDE


@pytest.fixture
def script(tmp_path, launch):
    """Runs a program to its end, beside `plugins/hello.py`, and returns what it printed."""

    def execute(plugin, source, *arguments):
        write(tmp_path / "hooks.py", HOOKS)
        write(tmp_path / "plugins/hello.py", plugin)
        write(tmp_path / "app.py", PRELUDE + textwrap.dedent(source))
        program = launch("app.py", *arguments, command=[sys.executable])
        wait_until(lambda: program.popen.poll() is not None, 90, program.explain)
        assert program.wait() == 0, program.stderr
        assert "internal error" not in program.stderr and "Exception ign" not in program.stderr
        return program.stdout

    return execute
