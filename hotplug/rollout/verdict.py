"""The verdict: pure functions of what each side did over the same time.

Each call picks its side by chance. So if the two sides are alike, each error falls on the candidate
with the probability of its share, whatever the error rate is and however that changes. An outage
therefore needs no special case. With a share of 10%, four errors out of four is one in 10,000.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

WARM_UP = 7
"""The times of a candidate's first calls are left out, because of imports, caches and JITs."""
MIN_TIMED = 13
_MIN_SLOWER = 0.001
_LEVEL = 5e-4
"""The test is repeated after every error, so the nth must pass at this level divided by n."""
_TOLERATED_RATE = 0.01
_DOUBT_LEVEL = 0.01
BEST = 0.05
"""This share of a side's calls, the quickest, shows what a call takes when nothing delays it."""
_CACHE_HIT = 1e-4

Times = Mapping[float, int]
"""This has the number of calls that took each time, in seconds."""


class Tally(NamedTuple):
    """One side's calls, and how many of them went wrong."""

    calls: int = 0
    errors: int = 0
    repeats: int = 0
    """These errors followed another in one `pinned()` block, which picked its side only once."""
    overlaps: int = 0
    """These were a hook's first error in a block, but followed an error of another hook."""

    @property
    def rate(self) -> float:
        return self.errors / self.calls if self.calls else 0.0


def total(tallies: Iterable[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))


def pooled(tallies: Iterable[tuple[str, Tally]]) -> Tally:
    """Add up tallies of named hooks, so that each pick of a side counts as one error at most.

    One call runs all the plugins that answer a hook, so only the one with most errors counts.
    """
    calls, errors = 0, dict[str, int]()
    for hook, tally in tallies:
        calls += tally.calls
        errors[hook] = max(errors.get(hook, 0), tally.errors - tally.repeats - tally.overlaps)
    return Tally(calls, sum(errors.values()))


def fails_more(candidate: Tally, serving: Tally, share: float) -> bool:
    """Whether the candidate has more of the errors than its share of the calls can explain."""
    ours, theirs = (side.errors - side.repeats for side in (candidate, serving))
    return _is_beyond_chance(ours, theirs, share)


def may_fail_more(candidate: Tally, serving: Tally) -> bool:
    """Whether the errors so far speak against a promotion, although they may be chance."""
    return candidate.rate > 2 * serving.rate + _TOLERATED_RATE


def is_slower(candidate: Times, serving: Times, share: float, slowdown: float) -> bool:
    """Whether the candidate's median is too long, beyond chance.

    If calls are either quick or slow, as with a cache, a median alone may flip by chance.
    """
    if sum(candidate.values()) < MIN_TIMED or not may_be_slower(candidate, serving, slowdown):
        return False
    limit = slow_limit(serving, slowdown)
    ours, theirs = (sum(n for t, n in side.items() if t > limit) for side in (candidate, serving))
    return _is_beyond_chance(ours, theirs, share)


def may_be_slower(candidate: Times, serving: Times, slowdown: float) -> bool:
    return bool(candidate and serving) and median(candidate) > slow_limit(serving, slowdown)


def is_slower_at_best(candidate: Times, serving: Times, slowdown: float) -> bool:
    """Whether even the candidate's quickest calls are too long, beyond chance.

    On a busy machine both sides also wait for a core or for the event loop, so 20 ms against 2 ms
    may have medians of 31 and 17. The quickest calls have waited least.
    """
    chance, count = _chance_at_best(candidate, serving, slowdown)
    return chance * count <= _LEVEL


def may_be_slower_at_best(candidate: Times, serving: Times, slowdown: float) -> bool:
    return _chance_at_best(candidate, serving, slowdown)[0] <= _DOUBT_LEVEL


def without_hits(times: Times) -> Times:
    """Leave out the calls that a cache in memory may have answered: a candidate's is still cold."""
    return {time: count for time, count in times.items() if time > _CACHE_HIT}


def _chance_at_best(candidate: Times, serving: Times, slowdown: float) -> tuple[float, int]:
    """Return how probable it is that the quick calls fell as they did, and how many they are."""
    candidate, serving = without_hits(candidate), without_hits(serving)
    timed, others = sum(candidate.values()), sum(serving.values())
    if timed < MIN_TIMED or not others:
        return 1, 1
    best, their_best = quantile(candidate, BEST), quantile(serving, BEST)
    limit = min(best / slowdown, best - _MIN_SLOWER)
    # A wait adds the same to both sides, so the medians must be apart as well.
    if their_best >= limit or median(candidate) - median(serving) < (best - their_best) / 2:
        return 1, 1
    ours, theirs = (sum(n for t, n in side.items() if t < limit) for side in (candidate, serving))
    count, share = ours + theirs, others / (timed + others)
    return (_binomial_tail(theirs, count, share) if theirs > count * share else 1), count


def median(times: Times) -> float:
    return quantile(times, 0.5)


def quantile(times: Times, share: float) -> float:
    left = sum(times.values()) * share
    return next(time for time in sorted(times) if (left := left - times[time]) <= 0)


def slow_limit(serving: Times, slowdown: float) -> float:
    """Return the seconds beyond which a call is too slow."""
    usual = median(serving) if serving else 0
    return max(usual * slowdown, usual + _MIN_SLOWER)


def _is_beyond_chance(ours: int, theirs: int, share: float) -> bool:
    count = ours + theirs
    return ours > count * share and _binomial_tail(ours, count, share) <= _LEVEL / count


def _binomial_tail(least: int, count: int, share: float) -> float:
    """Return the probability of `least` or more out of `count`. `least` is above the mean."""
    ways = math.lgamma(count + 1) - math.lgamma(least + 1) - math.lgamma(count - least + 1)
    term = math.exp(ways + least * math.log(share) + (count - least) * math.log1p(-share))
    tail = 0.0
    while term > tail * 1e-6:
        tail += term
        term *= (count - least) / (least + 1) * share / (1 - share)
        least += 1
    return tail
