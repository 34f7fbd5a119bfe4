"""After seeded edits of real packages, a patched process does what a fresh one does."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ORACLE = Path(__file__).parent / "oracle/run.py"
COUNT = 40


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("package", ["click", "flask", "rich"])
def test_an_edit_is_refused_or_gives_what_a_fresh_process_does(package):
    printed = subprocess.check_output([sys.executable, ORACLE, package, str(COUNT), "1"], text=True)
    reports = list(map(json.loads, printed.splitlines()))
    outcomes = Counter(report["outcome"] for report in reports)
    assert [report for report in reports if report["outcome"] == "wrong"] == []
    assert outcomes.total() == COUNT
    assert outcomes["same"] + outcomes["same, and changed"] >= COUNT / 2
