"""What frames and threads are called in files that have only one field for it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable

from hotplug.base.paths import in_stdlib
from hotplug.instruments.profile.model import Frame, Profile, Track


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # The folder has been deleted.
        return os.sep


_HERE = os.path.join(_working_folder(), "")
"""Where the user's shell is. A recorded program may move to another folder."""


def shown_path(file: str) -> str:
    """A path without the part that leads to the current folder, or to an environment."""
    short = in_stdlib(file) or file.rpartition(f"-packages{os.sep}")[2]
    return short.removeprefix(_HERE) if os.sep != _HERE else short


def function_names(profile: Profile) -> Callable[[Frame], str]:
    """Return a namer of functions. It adds the generation if a plugin has several here."""
    generations = defaultdict(set)
    for frame in profile.frames:
        generations[frame.plugin].add(frame.generation)

    def name(frame: Frame) -> str:
        is_ambiguous = len(generations[frame.plugin]) > 1
        return f"{frame.function} [{frame.owner}]" if is_ambiguous else frame.function

    return name


def track_names(profile: Profile) -> Callable[[Track], str]:
    """Return a namer of threads. It adds the process if the profile has several."""
    has_workers = len({track.process for track in profile.tracks}) > 1
    return lambda track: f"{track.name} ({track.process})" if has_workers else track.name
