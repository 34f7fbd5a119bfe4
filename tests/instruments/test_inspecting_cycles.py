"""Attaching and detaching over and over, with busy threads and reloads going on."""

import itertools
import threading

import pytest

from support.common import hammering, plugin, saying, wait_until
from support.tracing import SHOP, interpreter_settings, make_module

OPTIONS = {
    "trace": [{"target": t, "args": True, "lines": True} for t in ("shop:*", "greet", "a:greet")],
    "top": [{}],
    "stacks": [{}],
    "memory": [{"frames": 2}],
}
# These two walk the whole heap in each cycle, `stacks` from Python 3.14 on.
HEAVY = [pytest.param(name, 200, marks=pytest.mark.slow) for name in ("stacks", "memory")]


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "cycles"), [("trace", 200), ("top", 200), ("stacks", 20), ("memory", 20), *HEAVY]
)
def test_cycles_break_no_call_and_leave_nothing(host, greet, tmp_path, monkeypatch, name, cycles):
    shop = make_module("shop", SHOP, tmp_path, monkeypatch)
    host.write("a.py", saying("same"))
    before, options = interpreter_settings(), itertools.cycle(OPTIONS[name])
    with hammering(lambda: (shop.survive(), greet()), threads=2) as seen:
        for cycle in range(cycles):
            with host.attach(name, **next(options)):
                if cycle % 10 == 0:
                    host.write("a.py", saying("same", f"# {cycle}"))
    assert seen == {"(2, ['same'])"}
    assert interpreter_settings(shop.survive.__code__, greet.__code__) == before
    wait_until(lambda: plugin(host, "a").lingering == 0)
    wait_until(lambda: not any("instrument" in each.name for each in threading.enumerate()))
