"""Random writes, breaks, renames and deletes, checked against promises 2 to 4."""

import sys
import tempfile
import types
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from hotplug.testing import TemporaryHost

from support.common import states, wait_until

PLUGINS, HELPERS = ["a", "b", "c"], ["_x", "_y"]
NAMES = st.sampled_from(PLUGINS + HELPERS)
BREAKS = ["def broken(:", "1 / 0", "raise SystemExit", "@hotplug.hookimpl\ndef value(wrong): ..."]


def source(stamp, imports, ending):
    """`VERSIONS()` gives the stamp of this file and of all that it imports, as they were loaded."""
    statements = "; ".join(f"from . import {name}" for name in imports) or "pass"
    return f"""
import hotplug, ledger
LOAD = ledger.loaded(__name__)
hotplug.on_unload(lambda: ledger.cleaned.update([LOAD]))
{statements}
def VERSIONS():
    others = (m.VERSIONS() for m in [{", ".join(imports)}])
    return {{(__name__.split(".")[1], {stamp})}}.union(*others)
@hotplug.hookimpl
def value():
    return __name__.split(".")[1], VERSIONS()
{ending}
"""


class Folder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.temporary = tempfile.TemporaryDirectory()
        self.loads, self.stamp, self.files, self.served = [], 0, {}, {}
        self.ledger = sys.modules["ledger"] = types.ModuleType("ledger")
        self.ledger.loaded = lambda name: self.loads.append(name) or len(self.loads)
        self.ledger.cleaned = Counter()
        self.host, self.value = self.start()

    def start(self):
        # hypothesis caches every module that is not under a "tests" folder, which would linger.
        host = TemporaryHost(Path(self.temporary.name, "tests"), control=False)
        return host.start(), host.hookpoint(name="value", errors="raise")(lambda: None)

    def save(self, name, imports, ending):
        # Each imports only names that sort before its own, so there are no cycles.
        self.stamp += 1
        self.files[name] = (
            self.stamp,
            [other for other in sorted(imports) if other < name],
            ending,
        )
        self.host.write(f"{name}.py", source(*self.files[name]), sync=False)

    @rule(name=NAMES, imports=st.sets(NAMES, max_size=2))
    def write(self, name, imports):
        self.save(name, imports, "")

    @rule(first=NAMES, second=NAMES, imports=st.sets(NAMES, max_size=2))
    def write_two(self, first, second, imports):
        self.save(first, imports, "")
        self.save(second, imports, "")

    @rule(name=NAMES, imports=st.sets(NAMES, max_size=2), ending=st.sampled_from(BREAKS))
    def break_one(self, name, imports, ending):
        self.save(name, imports, ending if name in PLUGINS else ending.replace("@", "!"))
        self.host.sync()
        assert dict(self.value()) == self.served, "a bad save changed something"

    @precondition(lambda self: self.files)
    @rule(data=st.data())
    def delete(self, data):
        name = data.draw(st.sampled_from(sorted(self.files)))
        del self.files[name]
        self.host.remove(f"{name}.py", sync=False)

    @precondition(lambda self: self.files)
    @rule(data=st.data())
    def rename(self, data):
        old = data.draw(st.sampled_from(sorted(self.files)))
        kind = PLUGINS if old in PLUGINS else HELPERS
        new = data.draw(st.sampled_from(kind))
        if all(name < new for name in self.files[old][1]):
            (self.host.folder / f"{old}.py").rename(self.host.folder / f"{new}.py")
            self.files[new] = self.files.pop(old)

    @invariant()
    def promises_hold(self):
        self.host.sync()
        served, ours, count = dict(self.value()), states(self.host), len(self.loads)
        self.host.sync()
        assert len(self.loads) == count, "something was tried again for no reason"
        everything = set().union(*served.values())
        assert len(everything) == len(dict(everything)), "two versions of one file are live"
        stamps = {name: stamp for name, (stamp, _, _) in self.files.items()}
        for name, versions in served.items():
            if ours[name] == "live":
                assert versions <= set(stamps.items())
        live = {name for name, _ in everything}
        assert count - self.ledger.cleaned.total() == len(live), "clean-ups are missing"
        wait_until(lambda: not any(plugin.lingering for plugin in self.host.status().plugins))
        self.compare_with_a_fresh_start(served, ours)
        self.served = served

    def compare_with_a_fresh_start(self, served, ours):
        fresh, value = self.start()
        expected, theirs = dict(value()), states(fresh)
        fresh.stop()
        if "stale" not in ours.values():
            assert (served, ours) == (expected, theirs)
        if set(theirs.values()) <= {"live"}:
            assert (served, ours) == (expected, theirs)
        for name in expected.keys() - {name for name in ours if ours[name] == "live"}:
            assert "held back" in self.host.status().plugin(name).problem.message
        for name in served.keys() - expected.keys():
            assert ours[name] == "stale"

    def teardown(self):
        self.host.stop()
        self.temporary.cleanup()
        del sys.modules["ledger"]
        assert self.ledger.cleaned == Counter(range(1, len(self.loads) + 1))


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    """Nothing here saves in two steps, so there is no need to sit out a deleted file's grace."""
    monkeypatch.setattr("hotplug.sources.folder.GRACE", 0.001)


TestFolder = pytest.mark.long(Folder.TestCase)
TestFolder.settings = settings(max_examples=25, stateful_step_count=16)
