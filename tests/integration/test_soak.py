"""`make soak`, short and seeded."""

import subprocess
import sys

import pytest

from support.common import ROOT

FAULTS = (
    *("no descriptors", "unreadable folder", "full disk", "no threads", "closed stderr"),
    *("hung load", "blocking del", "reloads on sighup"),
)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.platform != "linux", reason="uses prlimit and /proc")
def test_everything_at_once():
    command = [sys.executable, ROOT / "soak/run.py", "--seconds", "40", "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for fault in FAULTS:
        assert fault in done.stdout
