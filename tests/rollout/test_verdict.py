"""The verdict's functions, on seeded runs of made-up calls. They are asked after every call."""

import math
import random
from collections import Counter

import pytest

from hotplug.rollout import verdict
from hotplug.rollout.verdict import Tally


def errors_at_rejection(seed, share, ours, theirs):
    """How many errors the candidate has had when it is rejected, or `None` after its 200 calls."""
    chance, calls, errors = random.Random(seed), [0, 0], [0, 0]
    while calls[True] < 200:
        side = chance.random() < share
        calls[side] += 1
        if chance.random() < (ours if side else theirs)(sum(calls)):
            errors[side] += 1
            serving, candidate = map(Tally, calls, errors)
            if side and verdict.fails_more(candidate, serving, share):
                return candidate.errors
    return None


@pytest.mark.parametrize(("share", "errors"), [(0.01, 2), (0.1, 4), (0.5, 15)])
def test_errors_of_the_candidate_alone_reject_it(share, errors):
    found = {errors_at_rejection(seed, share, lambda _: 0.3, lambda _: 0) for seed in range(50)}
    assert found == {errors}


@pytest.mark.parametrize(
    "rate", [lambda _: 0.05, lambda call: 500 < call < 700], ids=["flaky", "outage"]
)
def test_errors_of_both_sides_seldom_reject_it(rate):
    assert sum(bool(errors_at_rejection(seed, 0.1, rate, rate)) for seed in range(600)) < 3


@pytest.mark.parametrize(
    ("ours", "theirs", "is_slower"),
    [(0.02, 0.002, True), (0.004, 0.002, False), (0.0005, 0.00001, False)],
)
def test_slower_means_several_times_and_a_millisecond(ours, theirs, is_slower):
    assert verdict.is_slower({ours: 15}, {theirs: 200}, share=0.1, slowdown=3) is is_slower


def test_calls_that_are_either_quick_or_slow_do_not_reject_it():
    def times(chance, count):
        return Counter(chance.choice([1e-5, 0.05]) for _ in range(count))

    chances = map(random.Random, range(500))
    assert not any(verdict.is_slower(times(it, 15), times(it, 135), 0.1, 3) for it in chances)


def is_ever_slower_at_best(seed, ours, theirs):
    chance, times = random.Random(seed), [Counter(), Counter()]
    while times[True].total() < 200:
        side = chance.random() < 0.1
        times[side][float(f"{(ours if side else theirs)(chance):.2g}")] += 1
        is_due = side and times[True].total() % 10 == 0
        if is_due and verdict.is_slower_at_best(times[True], times[False], slowdown=3):
            return True
    return False


def delayed(seconds):
    return lambda chance: seconds + chance.expovariate(1 / 0.02)


def spread(seconds, hits=0):
    return lambda it: 2e-6 if it.random() < hits else seconds * it.lognormvariate(0, 0.5)


@pytest.mark.parametrize(
    ("ours", "theirs", "is_slower"),
    [
        pytest.param(delayed(0.02), delayed(0.002), True, id="ten times, on a busy machine"),
        pytest.param(delayed(0.004), delayed(0.002), False, id="twice, on a busy machine"),
        pytest.param(spread(0.02), spread(0.01), False, id="twice"),
        pytest.param(spread(0.05), spread(0.05, hits=0.3), False, id="a cold cache"),
    ],
)
def test_the_quickest_calls_show_what_the_medians_hide(ours, theirs, is_slower):
    assert {is_ever_slower_at_best(seed, ours, theirs) for seed in range(40)} == {is_slower}


def test_the_level_is_that_of_the_exact_binomial_distribution():
    for count in (4, 20, 300):
        for ours in range(count + 1):
            terms = (math.comb(count, n) * 9 ** (count - n) for n in range(ours, count + 1))
            is_rare = sum(terms) / 10**count <= 5e-4 / count
            assert verdict.fails_more(Tally(999, ours), Tally(999, count - ours), 0.1) is is_rare
