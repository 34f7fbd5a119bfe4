"""The instrument interface, through instruments in plugin files."""

import gc
import math
import os
import warnings

import pytest

from hotplug import HotplugError, UsageError

from support.common import ROOT, plugin, stays, wait_until

INSTRUMENT = """
import hotplug, probe

class Mine(hotplug.Instrument):
    duration = 60
    def start(self, session):
        self.session = probe.session = session
    def stop(self):
        probe.note("stop")
{body}

hotplug.on_unload(lambda: probe.note("unload"))

@hotplug.hookimpl
def hotplug_instruments():
    return {{"mine": Mine}}
"""


@pytest.fixture
def offer(host, probe):
    def write(*lines, name="mine.py"):
        host.write(name, INSTRUMENT.format(body="\n".join(f"    {line}" for line in lines)))

    return write


def test_it_shows_in_status_until_it_is_detached(host, offer, probe):
    offer("def __init__(self, factor=1): self.factor = factor", "def result(s): return s.factor")
    attachment = host.attach("mine", factor=7)
    assert host.status().instruments == ["mine"] and attachment.is_attached
    assert attachment.detach() == attachment.detach() == 7
    assert (host.status().instruments, attachment.ending, probe.seen) == ([], "detached", ["stop"])
    assert plugin(host, "mine").unmatched == []


def test_items_stream_until_the_count(host, offer):
    offer("interval, count = 0.001, 3", "def tick(self): self.session.emit('item')")
    attachment = host.attach("mine")
    assert (list(attachment), attachment.ending) == (["item"] * 3, "count")
    assert len(list(host.attach("mine", count=5))) == 5


@pytest.mark.parametrize("interval", [None, 0, 0.001, 3600])
def test_it_detaches_when_time_is_up(host, offer, interval):
    offer(f"interval = {interval}")
    attachment = host.attach("mine", duration=0.05)
    assert attachment.wait(20) and attachment.ending == "time"


def test_a_limit_can_be_lifted(host, offer):
    offer("duration = 0.01")
    with host.attach("mine", duration=math.inf) as attachment:
        stays(lambda: attachment.is_attached, 0.1)


def test_unread_items_are_bounded(host, offer, probe):
    offer()
    with host.attach("mine") as attachment:
        for number in range(10_050):
            probe.session.emit(number)
    assert (attachment.take(most=0), attachment.take(most=2)) == ([], [0, 1])
    assert (attachment.take(), attachment.dropped) == (list(range(2, 10_000)), 50)


@pytest.mark.parametrize("method", ["start", "tick", "stop", "result"])
@pytest.mark.parametrize("error", ["KeyError('oops')", "SystemExit('oops')"])
def test_a_fault_detaches_it_and_names_its_line(host, offer, probe, method, error):
    offer("interval = 0.001", f"def {method}(self, *_): raise {error}")
    with pytest.raises(HotplugError, match=r"(?s)'mine' failed.*mine\.py:\d+ in .*oops") as caught:
        host.attach("mine", duration=30 if method == "tick" else 0.01).result  # noqa: B018
    assert "attaching.py" not in str(caught.value)
    assert host.status().instruments == []
    assert probe.seen == ([] if method == "stop" else ["stop"])


def test_a_fault_in_a_guarded_callback_does_not_reach_the_program(host, offer, probe):
    offer()
    attachment = host.attach("mine")
    assert probe.session.guard(lambda: 1 / 0)() is None
    with pytest.raises(HotplugError, match="ZeroDivisionError"):
        attachment.detach()
    assert attachment.ending == "fault"
    assert probe.session.guard(lambda: "ran")() is None


def test_a_second_one_with_the_same_claim_is_told_why_not(host, offer):
    offer("claims = {'printer': 'there is one printer'}")
    with host.attach("mine"), host.attach("profile"), host.attach("profile"):
        with pytest.raises(HotplugError, match="while 'mine' is attached: there is one printer"):
            host.attach("mine")
        assert host.status().instruments == ["mine", "profile", "profile"]
    host.attach("mine").detach()


def test_an_attachment_outlasts_its_plugins_reload_and_then_lets_go(host, offer, probe):
    offer("def result(self): return 'old'")
    attachment = host.attach("mine")
    offer("def result(self): return 'new'")
    stays(lambda: "unload" not in probe.seen, 0.2)
    assert host.attach("mine").detach() == "new"
    assert attachment.detach() == "old"
    wait_until(lambda: "unload" in probe.seen)
    wait_until(lambda: gc.collect() >= 0 and plugin(host, "mine").lingering == 0)


def test_stopping_the_host_detaches_it_before_its_plugin_unloads(host, offer, probe):
    offer("def result(self): return 1")
    attachment = host.attach("mine")
    host.stop()
    assert (attachment.ending, attachment.result, probe.seen) == ("stopped", 1, ["stop", "unload"])
    host.start()
    assert host.attach("mine").detach() == 1


@pytest.mark.process
def test_a_forked_child_drops_the_parents_instruments(host, offer, probe):
    offer()
    with host.attach("mine") as attachment, warnings.catch_warnings(action="ignore"):
        if (child := os.fork()) == 0:
            os._exit(0 if probe.seen == ["stop"] and not host.status().instruments else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert attachment.is_attached and probe.seen == []


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mien", {}, "did you mean 'mine'"),
        ("zzz", {}, "there are memory, mine, profile"),
        ("profile", {"rat": 5}, "no option 'rat'; did you mean 'rate'"),
        ("profile", {"rate": 0}, "rate must be"),
        ("profile", {"rate": math.nan}, "rate must be"),
        ("profile", {"mode": "gpu"}, "mode must be"),
        ("profile", {"duration": -1}, "duration must be"),
        ("profile", {"duration": "5"}, "duration must be"),
        ("mine", {}, "missing a required argument: 'port'"),
    ],
)
def test_bad_requests_are_explained(host, offer, name, options, message):
    offer("def __init__(self, port): pass")
    with pytest.raises(UsageError, match=message):
        host.attach(name, **options)
    assert host.status().instruments == []


def test_wrong_offers_are_explained(host, offer):
    offer()
    offer(name="twin.py")
    with pytest.raises(HotplugError, match="both offer"):
        host.attach("mine")
    answer = "from hotplug import hookimpl\n@hookimpl\ndef hotplug_instruments(): return "
    host.write("twin.py", answer + "{'other': print}")
    with pytest.raises(HotplugError, match=r"subclass of hotplug\.Instrument"):
        host.attach("other")
    host.write("twin.py", answer + "['other']")
    with pytest.raises(HotplugError, match="returns no dict"):
        host.attach("other")


def test_the_example_instrument(host):
    host.add(ROOT / "examples/instrument/plugins/gc_pauses.py")
    callbacks = list(gc.callbacks)
    with host.attach("gc", slower_than=0) as attachment:
        gc.collect()
    assert "ms to free" in attachment.take()[0]
    assert attachment.result["collections"] >= 1 and gc.callbacks == callbacks
