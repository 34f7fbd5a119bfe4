"""What frames and threads are called in files that have only one field for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from hotplug.instruments.profiles import Frame, Profile, Track


def function_names(profile: Profile) -> Callable[[Frame], str]:
    """A function's own name; with its generation, if the profile has several of its plugin."""
    generations = defaultdict(set)
    for frame in profile.frames:
        generations[frame.plugin].add(frame.generation)

    def name(frame: Frame) -> str:
        is_ambiguous = len(generations[frame.plugin]) > 1
        return f"{frame.function} [{frame.owner}]" if is_ambiguous else frame.function

    return name


def track_names(profile: Profile) -> Callable[[Track], str]:
    """A thread's own name; with its process, if the profile has several."""
    has_workers = len({track.pid for track in profile.tracks}) > 1
    return lambda track: f"{track.name} (pid {track.pid})" if has_workers else track.name
