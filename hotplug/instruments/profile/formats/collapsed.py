"""Collapsed stacks, as flamegraph.pl reads them: `a (f.py:1);b (f.py:7) WEIGHT`."""

from __future__ import annotations

from collections import defaultdict

from hotplug.base.log import plain
from hotplug.instruments.profile.formats.naming import function_names
from hotplug.instruments.profile.model import Frame, Profile

_SEPARATORS = str.maketrans({";": ",", "\n": " ", "\t": " ", "\u2028": " ", "\u2029": " "})


def render(profile: Profile) -> bytes:
    """Write weights in microseconds, because samples stand for unequal times."""
    name = function_names(profile)

    def label(frame: Frame) -> str:
        place = f"{frame.file or f'<{frame.kind}>'}:{frame.line}"
        return plain(f"{name(frame)} ({place})").translate(_SEPARATORS)

    labels = {frame: label(frame) for frame in profile.frames}
    weights: dict[str, float] = defaultdict(float)
    for _, frames, seconds in profile.stacks():
        weights[";".join(labels[frame] for frame in frames)] += seconds
    lines = (f"{stack} {max(1, round(s * 1e6))}\n" for stack, s in sorted(weights.items()))
    return "".join(lines).encode()
