"""`hotplug status` with more plugins than rich can lay out in good time."""

import re

import pytest

from hotplug.cli import output

from support.common import declare_greet, saying
from support.operating import command


@pytest.fixture
def varied(host):
    declare_greet(host)
    host.write("日本語.py", saying("wide"))
    host.write("a_rather_long_name.py", saying("long"))
    host.write("broken.py", "raise KeyError('[red]\\x1b[2J')")
    for number in range(11):
        host.write("saved_often.py", saying(number))


@pytest.mark.parametrize("colour", [False, True])
def test_a_long_table_looks_like_a_short_one(varied, monkeypatch, colour):
    if colour:
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.delenv("NO_COLOR", raising=False)
    short = command("status").stdout
    monkeypatch.setattr(output, "_MAX_FITTED_ROWS", 1)
    long = command("status").stdout

    def bare(text):
        return [line.rstrip() for line in re.sub("\x1b\\[[0-9;]*m", "", text).split("\n")]

    assert bare(long) == bare(short)
    assert "日本語" in long
    assert "\x1b[2J" not in long
    assert ("\x1b[32mlive" in long) == ("\x1b" in long) == colour
