"""A profile: stacks with the time spent in them, by thread. Every format is written from this."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from hotplug.base.errors import HotplugError

if TYPE_CHECKING:
    from pathlib import Path

FORMAT, VERSION = "hotplug-profile", 1
ROOT = -1
"""The empty stack."""
MAX_STACKS = 200_000
MAX_SLICES = 300_000
MAX_TRACKS = 500
_TOUCHING = 1e-7

SourceKey = tuple[str, str, int]
"""A file, with the plugin and generation that loaded it, or "" and 0."""


class Frame(NamedTuple):
    """One level of a stack: a line in a function, a span, or an operator."""

    function: str
    file: str = ""
    line: int = 0
    first_line: int = 0
    plugin: str = ""
    generation: int = 0
    kind: Literal["python", "span", "operator"] = "python"

    @property
    def source(self) -> SourceKey:
        return self.file, self.plugin, self.generation

    @property
    def owner(self) -> str:
        return f"{self.plugin} generation {self.generation}" if self.plugin else ""

    def whole(self) -> Frame:
        """Return a frame that stands for the whole function, whichever of its lines runs."""
        return self._replace(line=self.first_line)


@dataclass
class Track:
    """What one thread did."""

    pid: int
    id: int
    name: str
    totals: dict[int, float] = field(default_factory=dict)
    """Seconds by stack."""
    slices: list[tuple[float, float, int]] = field(default_factory=list)
    """In order of time: seconds since the profile began, length, and stack."""
    machine: str = ""
    """A command with `--on` sets this, as it receives the profile."""

    @property
    def process(self) -> str:
        return f"pid {self.pid} on {self.machine}" if self.machine else f"pid {self.pid}"


class Profile:
    """The time that each thread spent in each stack.

    A stack is a number: `nodes[stack]` has the caller's stack and the index of the last frame.
    """

    def __init__(self, mode: str = "wall") -> None:
        self.mode = mode
        """What the seconds are: "wall", "cpu", "tasks", "operator", or a plugin's own word."""
        self.started = time.time()
        self.duration = 0.0
        self.samples = 0
        self.asked_samples = 0
        """How many samples there would be at the rate that was asked for."""
        self.frames: list[Frame] = []
        self.nodes: list[tuple[int, int]] = []
        self.tracks: list[Track] = []
        self.sources: dict[SourceKey, dict[int, str]] = {}
        self.notes: list[str] = []
        self._frame_numbers: dict[Frame, int] = {}
        self._node_numbers: dict[tuple[int, int], int] = {}
        self._slices = 0

    def __repr__(self) -> str:
        return f"<Profile of {self.seconds:.3g} s of {self.mode} time, {len(self.tracks)} threads>"

    @property
    def seconds(self) -> float:
        """The time of all threads together."""
        return sum(sum(track.totals.values()) for track in self.tracks)

    def add(self, frames: Iterable[Frame], seconds: float, thread: str = "all threads") -> None:
        """Count time for a stack, outermost frame first. For instruments in plugins."""
        known = (track for track in self.tracks if track.name == thread)
        track = next(known, None) or self.track(len(self.tracks) + 1, thread)
        stack = ROOT
        for frame in frames:
            stack = self.push(stack, frame)
        end = sum(track.slices[-1][:2]) if track.slices else 0.0
        self.count(track, stack, seconds)
        self.place(track, stack, end, seconds)
        self.duration = max(self.duration, end + seconds)

    def stacks(self) -> Iterator[tuple[Track, tuple[Frame, ...], float]]:
        """Yield each thread's stacks, outermost frame first, with their seconds."""
        for track in self.tracks:
            for stack, seconds in track.totals.items():
                yield track, self.frames_of(stack), seconds

    def write(
        self, folder: str | os.PathLike[str], formats: Iterable[str] = ("html",)
    ) -> list[Path]:
        """Write the files of these formats into a folder, and return their paths."""
        from hotplug.instruments.profile.formats import write

        return write(self, folder, formats)

    def text(self, frame: Frame) -> str:
        """Return a frame's line of source, as its generation loaded it."""
        return self.sources.get(frame.source, {}).get(frame.line, "").strip()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def track(self, number: int, name: str) -> Track:
        if len(self.tracks) < MAX_TRACKS:
            self.tracks.append(Track(os.getpid(), number, name))
        elif len(self.tracks) == MAX_TRACKS:
            self.tracks.append(Track(os.getpid(), 0, "other threads"))
        return self.tracks[-1]

    def push(self, caller: int, frame: Frame, bounded: bool = True) -> int:
        """Return the stack with `frame` on top of `caller`, or past the limit `caller` itself."""
        stack = self._node_numbers.get((caller, self._frame_numbers.get(frame, -1)))
        if stack is not None:
            return stack
        if bounded and len(self.nodes) >= MAX_STACKS:
            self.note(f"more than {MAX_STACKS:,} different stacks: later ones are cut short")
            return caller
        number = self._frame_numbers.setdefault(frame, len(self.frames))
        if number == len(self.frames):
            self.frames.append(frame)
        self.nodes.append((caller, number))
        stack = self._node_numbers[caller, number] = len(self.nodes) - 1
        return stack

    def count(self, track: Track, stack: int, seconds: float) -> None:
        if stack != ROOT and seconds > 0:
            track.totals[stack] = track.totals.get(stack, 0.0) + seconds

    def place(self, track: Track, stack: int, start: float, seconds: float) -> None:
        """Put a stack on a thread's timeline."""
        if stack == ROOT or seconds <= 0:
            return
        if track.slices:
            before, length, last = track.slices[-1]
            gap = start - before - length
            if gap < -_TOUCHING:  # Pooled threads share a track, and may overlap.
                return
            if last == stack and gap < _TOUCHING:
                track.slices[-1] = (before, length + seconds, stack)
                return
        if self._slices < MAX_SLICES:
            self._slices += 1
            track.slices.append((start, seconds, stack))
        else:
            self.note(f"the timeline ends after {MAX_SLICES:,} changes; the totals are complete")

    def frames_of(self, stack: int) -> tuple[Frame, ...]:
        found = []
        while stack != ROOT:
            stack, number = self.nodes[stack]
            found.append(self.frames[number])
        return tuple(reversed(found))

    def absorb(self, other: Profile) -> None:
        """Add another process's profile, on the same clock."""
        stacks = {ROOT: ROOT}
        for stack, (caller, number) in enumerate(other.nodes):
            stacks[stack] = self.push(stacks[caller], other.frames[number], bounded=False)
        shift = other.started - self.started
        for track in other.tracks:
            totals = {stacks[stack]: seconds for stack, seconds in track.totals.items()}
            slices = [(start + shift, length, stacks[s]) for start, length, s in track.slices]
            self.tracks.append(
                Track(track.pid, track.id, track.name, totals, slices, track.machine)
            )
        for key, lines in other.sources.items():
            self.sources.setdefault(key, {}).update(lines)
        for text in other.notes:
            self.note(text)
        self.duration = max(self.duration, other.duration + shift)
        self.samples += other.samples
        self.asked_samples += other.asked_samples

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            **{name: getattr(self, name) for name in _PLAIN},
            "asked_samples": self.asked_samples,
            "frames": self.frames,
            "nodes": self.nodes,
            "tracks": [[t.pid, t.id, t.name, [*t.totals.items()], t.slices] for t in self.tracks],
            "sources": [[key, [*lines.items()]] for key, lines in self.sources.items()],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Profile:
        if data["version"] != VERSION:
            raise HotplugError(
                f"the program sent a profile of version {data['version']}, and this hotplug "
                f"reads {VERSION}; run the hotplug command of the program's own environment"
            )
        profile = cls()
        for name in _PLAIN:
            setattr(profile, name, data[name])
        profile.asked_samples = data.get("asked_samples", 0)
        frames = [Frame(*frame) for frame in data["frames"]]
        for caller, number in data["nodes"]:
            profile.push(caller, frames[number], bounded=False)
        for pid, number, name, totals, slices in data["tracks"]:
            profile.tracks.append(Track(pid, number, name, dict(totals), [*map(tuple, slices)]))
        profile.sources = {tuple(key): dict(lines) for key, lines in data["sources"]}
        return profile


_PLAIN = ("mode", "started", "duration", "samples", "notes")


def merged(profiles: list[Profile]) -> Profile:
    whole = Profile(profiles[0].mode)
    whole.started = min(profile.started for profile in profiles)
    for profile in profiles:
        whole.absorb(profile)
    return whole
