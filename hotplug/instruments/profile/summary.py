"""The two questions that a profile answers first: which plugin, and which line."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple, TypeVar

from hotplug.base.paths import is_users
from hotplug.instruments.profile.model import Frame, Profile

K = TypeVar("K")
_NEARLY_ALL = 0.9
_MIN_MISSING = 5
"""A profile with this share of its samples, or with fewer than this many missing, kept its rate."""


class HotLine(NamedTuple):
    """A line of source, with the time spent on it."""

    frame: Frame
    seconds: float
    """Spent on this line itself, and in the libraries that it called."""
    text: str


def by_plugin(profile: Profile) -> dict[tuple[str, int], float]:
    """Return seconds by the innermost plugin and generation. ("", 0) is the program itself."""
    found: dict[tuple[str, int], float] = defaultdict(float)
    for _, frames, seconds in profile.stacks():
        owners = ((f.plugin, f.generation) for f in reversed(frames) if f.plugin)
        found[next(owners, ("", 0))] += seconds
    return _largest_first(found)


def by_name(profile: Profile, kind: str) -> dict[str, float]:
    """Return the seconds inside each span, or in each operator without those that it called."""
    found: dict[str, float] = defaultdict(float)
    for _, frames, seconds in profile.stacks():
        counted = frames if kind == "span" else frames[-1:]
        for name in {frame.function for frame in counted if frame.kind == kind}:
            found[name] += seconds
    return _largest_first(found)


def hottest_lines(profile: Profile) -> list[HotLine]:
    """Return seconds by the innermost line that the user wrote, or else by the innermost line."""
    found: dict[Frame, float] = defaultdict(float)
    for _, frames, seconds in profile.stacks():
        lines = [frame for frame in reversed(frames) if frame.file]
        # Generated code has no line to show, even where it runs in a plugin's globals.
        lines = [frame for frame in lines if not _is_generated(frame)] or lines
        own = (frame for frame in lines if frame.plugin or is_users(frame.file))
        if lines:
            found[_line_of(lines, next(own, None))] += seconds
    ranked = _largest_first(found)
    return [HotLine(frame, seconds, profile.text(frame)) for frame, seconds in ranked.items()]


def margin_of_error(profile: Profile) -> float | None:
    """Return by how much chance may have moved a share, at 95% confidence, if it was sampled.

    This is the worst case: a share of one half, and threads that all do the same at the same time.
    """
    return min(1.96 * math.sqrt(0.25 / profile.samples), 1.0) if profile.samples else None


def notes(profile: Profile) -> list[str]:
    """Return the profile's own notes, and one if it has too few samples."""
    taken, asked, margin = profile.samples, profile.asked_samples, margin_of_error(profile)
    if not margin or taken >= asked * _NEARLY_ALL or asked - taken < _MIN_MISSING:
        return profile.notes
    return [
        *profile.notes,
        f"only {taken:,} of {asked:,} samples could be taken, so a share may be off by "
        f"{margin * 100:.1f} points (95% confidence); a longer profile narrows that",
    ]


def _is_generated(frame: Frame) -> bool:
    return frame.file.startswith("<") and not frame.file.startswith(("<stdin", "<ipython"))


def _line_of(inner_first: list[Frame], own: Frame | None) -> Frame:
    """Return the user's line, unless that is in a script that only launches an installed program.

    Such a line explains none of that program's time, so the innermost line is returned instead.
    """
    is_launcher = own is inner_first[-1] and own.function == "<module>" and len(inner_first) > 8
    return inner_first[0] if own is None or is_launcher else own


def _largest_first(seconds: dict[K, float]) -> dict[K, float]:
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))
