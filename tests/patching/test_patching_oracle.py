"""After seeded edits of real packages, a patched process does what a fresh one does."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ORACLE = Path(__file__).parent / "oracle/run.py"
LONG = [pytest.param(name, 40, marks=pytest.mark.slow) for name in ("click", "flask", "rich")]


@pytest.mark.process
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("package", "count"), [("click", 6), *LONG])
def test_an_edit_is_refused_or_gives_what_a_fresh_process_does(package, count):
    printed = subprocess.check_output([sys.executable, ORACLE, package, str(count), "1"], text=True)
    reports = list(map(json.loads, printed.splitlines()))
    outcomes = Counter(report["outcome"] for report in reports)
    assert [report for report in reports if report["outcome"] == "wrong"] == []
    assert outcomes.total() == count
    assert outcomes["same"] + outcomes["same, and changed"] >= count / 2
