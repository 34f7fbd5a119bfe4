"""speedscope's own format, with one sampled profile for each thread."""

from __future__ import annotations

import functools
import json
import math
from typing import Any

from hotplug.base.version import VERSION
from hotplug.instruments.profile.formats.naming import function_names, track_names
from hotplug.instruments.profile.model import Profile, Track


def render(profile: Profile) -> bytes:
    name, track_name = function_names(profile), track_names(profile)
    numbers = {frame: number for number, frame in enumerate(profile.frames)}

    @functools.cache
    def sample(stack: int) -> list[int]:
        return [numbers[frame] for frame in profile.frames_of(stack)]

    def sampled(track: Track) -> dict[str, Any]:
        weights = _weights(track)
        return {
            "type": "sampled",
            "name": track_name(track),
            "unit": "seconds",
            "startValue": 0,
            "endValue": sum(seconds for _, seconds in weights),
            "samples": [sample(stack) for stack, _ in weights],
            "weights": [seconds for _, seconds in weights],
        }

    frames = [
        {"name": name(f)} | ({"file": f.file, "line": f.line} if f.file else {})
        for f in profile.frames
    ]
    tracks = sorted(profile.tracks, key=lambda track: -sum(track.totals.values()))
    document = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": f"hotplug@{VERSION}",
        "name": f"{profile.mode} time",
        "shared": {"frames": frames},
        "profiles": [sampled(track) for track in tracks or [Track(0, 0, "no samples")]],
    }
    return json.dumps(document, separators=(",", ":")).encode()


def _weights(track: Track) -> list[tuple[int, float]]:
    """Return stacks with their seconds, in order of time if the timeline adds up to the totals."""
    timeline = [(stack, length) for _, length, stack in track.slices]
    is_whole = math.isclose(sum(s for _, s in timeline), sum(track.totals.values()), rel_tol=1e-6)
    return timeline if is_whole else list(track.totals.items())
