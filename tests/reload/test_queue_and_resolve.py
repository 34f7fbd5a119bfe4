"""The queue and `resolve` by themselves: one thread takes the steps of each reload by hand."""

import time

import pytest

from hotplug.concurrency.scheduler import Wakeup
from hotplug.host.reload.queue import ReloadQueue
from hotplug.host.reload.resolve import resolve

from support.common import saying


class Stepper:
    """A queue of its own on a host whose loader is idle, with a clock that the test moves."""

    def __init__(self, host):
        self.host, self.engine, self.ahead = host, host._running(), 0.0
        runtime, wake = self.engine.runtime, Wakeup(lambda: None)
        self.queue = ReloadQueue(
            self.engine.state, runtime.handover, runtime.publisher, wake, self.clock
        )

    def clock(self):
        return time.monotonic() + self.ahead

    def save(self, **sources):
        for name, source in sources.items():
            if source is None:
                self.host.remove(f"{name}.py", sync=False)
            else:
                self.host.write(f"{name}.py", source, sync=False)
        scanner, found = self.engine.runtime.scanner, {}
        while found.keys() != sources.keys():
            found |= scanner.scan(everything=True, asked=True)
        scanner.relax()
        return self.queue.add(self.engine.state.update(found, {}))

    def claim(self):
        self.ahead += 1  # The running reloads are slow by now, so they may be overtaken.
        return self.queue.claim_next()

    def plan(self):
        reload = self.claim()
        reload.prepare()
        joining, leaving, failures = resolve(reload.prepared)
        reload.abandon(again=False)
        return {each.name for each in joining}, {each.name for each in leaving}, set(failures)


@pytest.fixture
def stepper(make_host):
    host = make_host()
    host.write("_shared.py", "X = 1")
    for name in "ab":
        host.write(f"{name}.py", saying(name, "import _shared"))
    host.write("alone.py", saying("alone"))
    return Stepper(host.start())


def finish(reload):
    with reload.running(first=False):
        reload.prepare()
        with reload.commit() as plan:
            reload.retire(plan)


def test_a_batch_waits_for_the_reload_that_has_its_names(stepper):
    first = stepper.save(_shared="X = 2")
    slow = stepper.claim()
    assert slow.prepared.names == {"_shared", "a", "b"}
    blocked = stepper.save(a=saying("again"))
    assert stepper.claim() is None
    free = stepper.save(alone=saying("again"))
    finish(stepper.claim())
    assert stepper.queue.is_done(free, "alone") and not stepper.queue.is_done(free)
    finish(slow)
    assert stepper.queue.is_done(first) and not stepper.queue.is_done(blocked)
    finish(stepper.claim())
    assert stepper.queue.is_done(free)


def test_a_batch_waits_behind_a_waiting_one_that_shares_a_name(stepper):
    stepper.save(a=saying("slow"))
    stepper.claim()
    stepper.save(a=saying("next"), alone=saying("with it"))
    stepper.save(alone=saying("later"))
    assert stepper.claim() is None


def test_a_claimed_reload_that_never_started_can_be_given_up(stepper):
    ticket = stepper.save(alone=saying("new"))
    assert stepper.claim().abandon(again=True)
    finish(stepper.claim())
    assert stepper.queue.is_done(ticket) and stepper.engine.state.live("alone").number == 2


ALL = {"_shared", "a", "b"}


@pytest.mark.parametrize(
    ("sources", "joining", "leaving", "failures"),
    [
        ({"_shared": "X = 2"}, ALL, ALL, set()),
        ({"_shared": "1 / 0", "alone": "X = 1"}, {"alone"}, {"alone"}, ALL),
        ({"_shared": "X = 2", "a": "import _shared\n1 / 0"}, set(), set(), ALL),
        ({"a": None}, set(), {"a"}, set()),
        ({"a": None, "b": "X = 1"}, {"b"}, ALL, set()),
    ],
)
def test_what_goes_live(stepper, sources, joining, leaving, failures):
    stepper.save(**sources)
    assert stepper.plan() == (joining, leaving, failures)
