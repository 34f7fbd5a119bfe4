"""pprof's format: a gzipped protocol buffer, with plugin, generation and thread as labels.

The numbers of the fields are those in pprof's `profile.proto`. Only whole numbers and nested
messages occur in it, which are simple enough to encode here.
"""

from __future__ import annotations

import gzip

from hotplug.instruments.profile import summary
from hotplug.instruments.profile.formats.naming import function_names, track_names
from hotplug.instruments.profile.model import Frame, Profile

_FIELDS = {
    "profile": {"sample_type": 1, "sample": 2, "mapping": 3, "location": 4, "function": 5}
    | {"string_table": 6, "time_nanos": 9, "duration_nanos": 10, "comment": 13},
    "value_type": {"type": 1, "unit": 2},
    "sample": {"location_id": 1, "value": 2, "label": 3},
    "label": {"key": 1, "str": 2},
    "mapping": {"id": 1, "has_functions": 7, "has_filenames": 8, "has_line_numbers": 9},
    "location": {"id": 1, "mapping_id": 2, "line": 4},
    "line": {"function_id": 1, "line": 2},
    "function": {"id": 1, "name": 2, "filename": 4, "start_line": 5},
}
_NUMBER, _BYTES = 0, 2
"""The two wire types."""


class _Strings(dict[str, int]):
    """The table of strings, which gives each its index when it is first asked for."""

    def __missing__(self, text: str) -> int:
        index = self[text] = len(self)
        return index


def render(profile: Profile) -> bytes:
    strings, name = _Strings({"": 0}), function_names(profile)
    locations = {frame: number for number, frame in enumerate(profile.frames, 1)}
    wholes = dict.fromkeys(frame.whole() for frame in profile.frames)
    functions = {frame: number for number, frame in enumerate(wholes, 1)}

    def location(frame: Frame) -> bytes:
        line = _message("line", function_id=functions[frame.whole()], line=frame.line)
        return _message("location", id=locations[frame], mapping_id=1, line=line)

    def function(frame: Frame) -> bytes:
        names = {"name": strings[name(frame)], "filename": strings[frame.file]}
        return _message("function", id=functions[frame], start_line=frame.first_line, **names)

    message = _message(
        "profile",
        sample_type=_message("value_type", type=strings[profile.mode], unit=strings["nanoseconds"]),
        sample=_samples(profile, locations, strings),
        # This mapping tells pprof that there is no binary in which to look for names.
        mapping=_message("mapping", id=1, has_functions=1, has_filenames=1, has_line_numbers=1),
        location=list(map(location, locations)),
        function=list(map(function, functions)),
        comment=[strings[note] for note in summary.notes(profile)],
        time_nanos=round(profile.started * 1e9),
        duration_nanos=round(profile.duration * 1e9),
        string_table=[text.encode(errors="backslashreplace") for text in strings],
    )
    return gzip.compress(message, mtime=0)


def _samples(profile: Profile, locations: dict[Frame, int], strings: _Strings) -> list[bytes]:
    track_name, found = track_names(profile), []
    for track, frames, seconds in profile.stacks():
        labels = {"thread": track_name(track)}
        if owner := next((frame for frame in reversed(frames) if frame.plugin), None):
            labels |= {"plugin": owner.plugin, "generation": str(owner.generation)}
        sample = _message(
            "sample",
            location_id=[locations[frame] for frame in reversed(frames)],
            value=round(seconds * 1e9),
            label=[_message("label", key=strings[k], str=strings[v]) for k, v in labels.items()],
        )
        found.append(sample)
    return found


def _message(kind: str, /, **fields: int | bytes | list[int] | list[bytes]) -> bytes:
    parts = []
    for name, given in fields.items():
        tag = _FIELDS[kind][name] << 3
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, bytes):
                parts += [_varint(tag | _BYTES), _varint(len(value)), value]
            else:
                parts += [_varint(tag | _NUMBER), _varint(value)]
    return b"".join(parts)


def _varint(number: int) -> bytes:
    """Encode seven bits to a byte, lowest first. A negative number counts back from 2**64."""
    number, found = number % 2**64, bytearray()
    while number > 0x7F:
        found.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*found, number])
