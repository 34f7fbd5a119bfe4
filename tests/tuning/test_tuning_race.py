"""What a race measures, what it drops, and what it leaves alone."""

import collections
import dataclasses
import functools
import sys
import threading

import numpy
import pytest

from hotplug import HotplugError, UsageError

from support.common import plugin, wait_until
from support.tuning import declare_total, reasons, strategy

ONE = [([1],)]


@pytest.fixture
def total(host):
    host.write("fast.py", strategy("'fast'"))
    return declare_total(host)


def tuning_threads():
    return [thread for thread in threading.enumerate() if thread.name == "hotplug-tuning"]


def test_faulty_strategies_are_dropped_with_the_reason(host, total):
    host.write("raises.py", strategy("0", "raise KeyError('eur')"))
    host.write("exits.py", strategy("0", "raise SystemExit(3)"))
    host.write("wrong.py", strategy("0", "return -1, 0"))
    host.write("silent.py", strategy("0", "return None"))
    host.write("shapeless.py", strategy("0", "return 1"))
    host.write("meddles.py", strategy("0", "items.reverse()"))
    host.write("subtle.py", strategy("0", "items = [1, 2]"))
    host.write("tires.py", strategy("0", "next(LEFT)", "LEFT = iter(range(2))"))
    given = [1, 2]
    tuning = host.tune(total, [(given,), ([3, 4],)])
    found = reasons(tuning)
    assert found.pop("raises").startswith("raised KeyError: 'eur' at ")
    assert found.pop("exits").endswith("exits.py:6")
    assert found.pop("tires").startswith("raised StopIteration")
    assert found.pop("shapeless").endswith("mend same=")
    assert found == {
        "wrong": "answered differently: (-1, 0), not (3, 'reference')",
        "subtle": "answered differently: (3, 0), not (7, 'reference')",
        "silent": "returned None",
        "meddles": "changed its argument 'items'",
    }
    assert given == [1, 2]
    assert total(given) == (3, "fast")
    assert plugin(host, "raises").errors == 0


def test_the_race_goes_on_when_the_only_quick_strategy_fails_late(host, total):
    host.write("fast.py", strategy("0", "time.sleep(0.002); 1 / LEFT.pop()", "LEFT = [0, 1, 1, 1]"))
    tuning = host.tune(total, ONE)
    assert "ZeroDivisionError" in reasons(tuning)["fast"]
    assert tuning.winners[1].strategy == "default"


def test_a_strategy_that_is_right_only_at_first_does_not_win(host, total):
    host.write("fast.py", strategy("0", "KEPT.extend(items); items = KEPT[:2]", "KEPT = []"))
    tuning = host.tune(total, ONE)
    assert reasons(tuning)["fast"].startswith("answered differently")
    assert total([1]) == (1, "reference")


@pytest.mark.long
def test_hung_strategies_hold_up_neither_calls_nor_the_next_tuning(host, total, probe):
    probe.gate = threading.Event()
    host.write("spins.py", strategy("0", "while True: pass"))
    host.write("waits.py", strategy("0", "probe.note(1); probe.gate.wait()", "import probe"))
    interval = sys.getswitchinterval()
    try:
        tuning = host.tune(total, [([1],), ([1, 2],)], timeout=1)
        first = {each.strategy: each.reason for each in tuning.dropped if each.workload == 1}
        assert first["spins"].startswith("gave no answer in 1 s at ")
        assert first["waits"].endswith("waits.py:6")
        assert "hung earlier" in reasons(tuning)["waits"]
        assert probe.seen == [1]
        assert total([1, 2]) == (3, "fast")
        host.disable("spins")
        host.disable("waits")
        assert host.tune(total, [([],)]).winners[0].strategy == "fast"
    finally:
        probe.gate.set()
    wait_until(lambda: not tuning_threads())
    assert sys.getswitchinterval() == pytest.approx(interval)


def test_slow_candidates_are_dropped_early_and_a_slow_first_call_is_forgiven(host, total):
    host.write("fast.py", strategy("'fast'", "time.sleep(0.004)"))
    host.write("jit.py", strategy("'jit'", "COLD and time.sleep(COLD.pop())", "COLD = [0.2]"))
    records = host.tune(total, ONE).recorder.records()
    rounds = {record.strategy: record.measurement.rounds for record in records}
    assert rounds["jit"] >= 5 > rounds["default"]
    assert total([1]) == (1, "jit")


def test_one_that_was_dropped_early_returns_if_the_leader_slows_down(host, total):
    host.write(
        "fast.py", strategy("'fast'", "time.sleep(0.002 if P and P.pop() else 0.04)", "P = [1, 1]")
    )
    host.write("steady.py", strategy("'steady'", "time.sleep(0.008)"))
    assert host.tune(total, ONE).winners[1].strategy == "steady"


def test_the_incumbent_stays_unless_it_is_clearly_beaten(host, total):
    host.write("fast.py", strategy("'fast'", "time.sleep(0.005)"))
    host.tune(total, ONE)
    host.write("close.py", strategy("'close'", "time.sleep(0.004)"))
    assert host.tune(total, ONE, tolerance=2).winners[1].strategy == "fast"
    assert total([1]) == (1, "fast")
    host.write("clear.py", strategy("'clear'"))
    assert host.tune(total, ONE, tolerance=2).winners[1].strategy == "clear"


def test_a_lead_that_is_within_the_noise_does_not_count(host, total):
    """Its median is a little below the reference's, and its rounds are far either side."""
    pauses = "import itertools; PAUSES = itertools.cycle([0.004, 0.018, 0.036])"
    host.write("fast.py", strategy("'fast'", "time.sleep(next(PAUSES))", pauses))
    assert host.tune(total, ONE).winners[1].strategy == "default"


def test_a_busy_program_does_not_handicap_a_strategy_that_lets_go_of_the_gil(host):
    @host.hookpoint(firstresult=True, workload=len, same=lambda a, b: True)
    def total(items):
        return sum(range(40_000)), "reference"

    host.write("fast.py", strategy("'fast'", "os.stat('/')", "import os"))
    host.write("idle.py", strategy("'idle'", "time.sleep(0.005)"))
    spinning = [True]

    def spin():
        while spinning:
            pass

    spinner = threading.Thread(target=spin)
    spinner.start()
    try:
        tuning = host.tune(total, ONE)
    finally:
        spinning.clear()
        spinner.join()
    assert tuning.winners[1].strategy == "fast"


def test_arguments_that_cannot_be_copied_are_named(host, total):
    with pytest.raises(HotplugError, match=r"argument 'items' \(of type list\) cannot be copied"):
        host.tune(total, [([threading.Lock()],)])


def test_inputs_are_bounded(host, probe):
    @host.hookpoint(firstresult=True, workload=len)
    def total(items):
        return sum(items), 0

    host.write("fast.py", strategy("0", "probe.seen.add(tuple(items))", "import probe"))
    probe.seen = set()
    inputs = [([],), *(([n],) for n in range(1100)), ([1, 2],)]
    tuning = host.tune(total, inputs, max_workloads=2)
    assert list(tuning.winners) == [0, 1]
    assert probe.seen == {(), *((n,) for n in range(1000))}
    assert "only the first 2 workloads" in tuning.notes[1]
    assert "only the first 1,000 inputs of workload 1" in tuning.notes[0]
    with pytest.raises(HotplugError, match="512 MiB"):
        host.tune(total, [(numpy.broadcast_to(0.0, (2**30,)),)])


def test_an_input_on_which_the_reference_raises_is_left_out(host, total):
    tuning = host.tune(total, [(["a"],), ([1],), (["a", "b"],)])
    assert list(tuning.winners) == [1]
    assert tuning.notes[0].startswith("workload 2 was left out: the reference raised TypeError")


def test_mistakes_in_the_request_are_explained(host, total, greet):
    for hook, inputs, options, advice in [
        (greet, ONE, {}, "firstresult=True and workload="),
        (len, ONE, {}, "not a hook point of this host"),
        ("totl", ONE, {}, "did you mean 'total'"),
        (total, [[1]], {}, r"as \(value,\)"),
        (total, [(1, 2)], {}, r"does not fit total\(items\)"),
        (total, [], {}, "no inputs"),
        (total, ONE, {"tolerence": 1}, "did you mean 'tolerance'"),
        (total, ONE, {"timeout": 0}, "more than 0"),
    ]:
        with pytest.raises(UsageError, match=advice):
            host.tune(hook, inputs, **options)
    for workload, advice in [
        (lambda items: [1], "unhashable"),
        (lambda items: object(), "address"),
    ]:
        with pytest.raises(HotplugError, match=advice):
            host.tune(declare_total(host, workload=workload), ONE)
    host.remove("fast.py")
    with pytest.raises(HotplugError, match="no plugin implements total"):
        host.tune(total, ONE)


def test_a_strategy_that_is_edited_during_its_race_is_not_used(host, total, probe):
    probe.gate, results = threading.Event(), []
    above = "import probe\non_unload(lambda: probe.note('unloaded'))"
    host.write(
        "fast.py", strategy("'fast'", "probe.seen or probe.note(1); probe.gate.wait()", above)
    )
    tuner = threading.Thread(target=lambda: results.append(host.tune(total, ONE, timeout=60)))
    tuner.start()
    try:
        wait_until(lambda: probe.seen)
        with pytest.raises(HotplugError, match="already being tuned"):
            host.tune(total, ONE)
        host.write("fast.py", strategy("'edited'"))
        assert "unloaded" not in probe.seen
    finally:
        probe.gate.set()
        tuner.join()
    assert "fast changed during the race" in results[0].notes[0]
    assert total([1]) == (1, "reference")
    wait_until(lambda: "unloaded" in probe.seen)


@pytest.fixture
def agrees(host, probe):
    """Whether a strategy that answers `got` may replace a reference that answers `expected`."""
    host.write(
        "other.py", "import probe\nfrom hotplug import *\n@hookimpl\ndef make(): return probe.got"
    )

    @host.hookpoint(firstresult=True, workload=lambda argument: 0)
    def make(argument):
        return probe.expected

    def compare(expected, got, argument=None):
        probe.expected, probe.got = expected, got
        found = reasons(host.tune(make, [(argument,)])).get("other")
        assert found is None or found.startswith("answered differently")
        return found is None

    return compare


@dataclasses.dataclass
class Box:
    content: object


class Plain:
    def __init__(self, content):
        self.content = content


def test_default_comparison(agrees):
    array = functools.partial(numpy.array, dtype="float32")
    assert agrees([1, float("nan")], [1.0, float("nan")])
    assert agrees(array([1, 0, numpy.nan]), array([1.00001, 1e-6, numpy.nan]))
    assert agrees({"a": (Box(array([1, 2])),)}, {"a": (Box(array([1.00001, 2])),)})
    assert agrees(Plain(array([1, 2])), Plain(array([1, 2])))
    assert agrees({"a": array([1, 2])}, collections.defaultdict(list, a=array([1, 2])))
    assert agrees(numpy.float64(0.3), 0.1 + 0.2)
    assert not agrees(collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1))
    assert not agrees(0.3, 0.1 + 0.2)
    assert not agrees([1], (1,))
    assert not agrees(Plain(1), Plain(2))
    assert not agrees(array([1, 2]), array([1.01, 2]))
    assert not agrees(array([1e-20, 2e-20]), array([0, 0]))
    assert not agrees(array([1e9, 1, 1]), array([1e9, 1, 2]))
    assert not agrees([array([1])], [array([[1]])])
    assert not agrees(array([1]), numpy.array([1.0]))
    assert not agrees(array([1]), [1.0])
    assert not agrees(numpy.array([10**12]), numpy.array([10**12 + 1]))


@pytest.mark.slow
def test_tensors_compare_sensibly_and_are_copied_out_of_their_graph(agrees):
    torch = pytest.importorskip("torch")

    a, b = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))
    inside_a_graph = a.clone().requires_grad_() * 2
    assert agrees(a @ b, (a[:, :, None] * b).sum(1), inside_a_graph)
    assert agrees([a.bfloat16()], [(a * 1.001).bfloat16()])
    assert agrees(torch.arange(3), torch.arange(3), a[:2])
    assert not agrees(a @ b, b @ a)
    assert not agrees(a, a.double())
    assert not agrees(torch.ones(2), torch.ones(1))
    assert not agrees(a, a.numpy())
