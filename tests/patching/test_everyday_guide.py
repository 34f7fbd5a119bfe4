"""The guide to everyday work, followed step by step."""

import re
import shlex

import pytest

from support.common import ROOT, wait_until, write
from support.manual import block_with, files
from support.patching import edit

PAGE = ROOT / "docs/everyday.md"
STEPS = re.findall(r"^\| `(.*?)` \| `(.*?)` \| (.*?) \| `(.*?)` \|$", PAGE.read_text(), re.M)


@pytest.fixture
def shop(tmp_path):
    return write(tmp_path / "shop.py", files(PAGE)["shop.py"].replace("sleep(1)", "sleep(0.01)"))


def start(launch, text):
    process = launch(*shlex.split(block_with(PAGE.name, text))[1:])
    process.prints("36.00")
    return process


def test_each_edit_does_what_the_table_says(shop, launch):
    dev, starts = start(launch, "hotplug dev shop.py"), 1
    assert len(STEPS) == 6
    for old, new, outcome, line in STEPS:
        dev.err.clear()
        edit(shop, old, new)
        dev.logs(line)
        starts += "starts" in outcome
        wait_until(lambda n=starts: dev.stdout.count("order 1:") == n, explain=dev.explain)
        for price in re.findall(r"\d+\.00", outcome):
            dev.prints(price)
    dev.end()


def test_the_report_without_restarts(shop, launch):
    served = start(launch, "hotplug serve shop.py")
    edit(shop, "items = 3", "items = 4")
    served.logs(block_with(PAGE.name, "not patched").strip())
    served.prints("36.00")
