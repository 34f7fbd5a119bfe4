"""The table that `pstats` and snakeviz read. Samples count no calls, so "ncalls" counts stacks."""

from __future__ import annotations

import itertools
import marshal
from collections import defaultdict

from hotplug.instruments.profile.formats.naming import function_names
from hotplug.instruments.profile.model import Profile

Key = tuple[str, int, str]
_NOTHING = {("~", 0, "<no samples>"): (1, 1, 0.0, 0.0, dict[Key, object]())}
"""`pstats` refuses an empty table."""


class _FunctionTimes:
    """The count, own time and total time of a function, or of its calls from one caller."""

    def __init__(self) -> None:
        self.count, self.own, self.total = 0, 0.0, 0.0

    def add(self, seconds: float, is_own: bool) -> None:
        self.count += 1
        self.total += seconds
        self.own += seconds if is_own else 0.0

    def row(self) -> tuple[int, int, float, float]:
        return self.count, self.count, self.own, self.total


def render(profile: Profile) -> bytes:
    name = function_names(profile)
    keys = {frame: (frame.file or "~", frame.first_line, name(frame)) for frame in profile.frames}
    times: dict[Key, _FunctionTimes] = defaultdict(_FunctionTimes)
    callers: dict[Key, dict[Key, _FunctionTimes]] = defaultdict(lambda: defaultdict(_FunctionTimes))
    for _, frames, seconds in profile.stacks():
        stack = [keys[frame] for frame in frames]
        for key in set(stack):  # Recursion counts once.
            times[key].add(seconds, key == stack[-1])
        for caller, key in set(itertools.pairwise(stack)):
            callers[key][caller].add(seconds, [caller, key] == stack[-2:])
    table = {
        key: (*each.row(), {caller: edge.row() for caller, edge in callers[key].items()})
        for key, each in times.items()
    }
    return marshal.dumps(table or _NOTHING)
