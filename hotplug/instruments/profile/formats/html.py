"""One offline page: a flame graph, and source with the heat of each line."""

from __future__ import annotations

import base64
import hashlib
import json
import time
from importlib import resources
from typing import Any

from hotplug.base.log import plain
from hotplug.base.paths import is_library
from hotplug.instruments.profile import summary
from hotplug.instruments.profile.formats.naming import shown_path, track_names
from hotplug.instruments.profile.model import Frame, Profile

_HOT_LINES = 12


def render(profile: Profile) -> bytes:
    page, style, script = (_asset(f"page.{kind}") for kind in ("html", "css", "js"))
    data = json.dumps(_data(profile), separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    parts = {"digest": digest, "style": style, "script": script, "data": data}
    return page.format_map(parts).encode()


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _data(profile: Profile) -> dict[str, Any]:
    keys = sorted({frame.source for frame in profile.frames if frame.file})
    sources = {key: number for number, key in enumerate(keys)}
    numbers = {frame: number for number, frame in enumerate(profile.frames)}
    track_name = track_names(profile)

    def described(frame: Frame) -> list[object]:
        source = sources.get(frame.source, -1)
        return [plain(frame.function), source, frame.line, frame.first_line, frame.kind]

    return {
        "version": 1,
        "mode": profile.mode,
        "duration": profile.duration,
        "samples": profile.samples,
        "started": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(profile.started)),
        "notes": summary.notes(profile),
        "frames": [described(frame) for frame in profile.frames],
        "nodes": profile.nodes,
        "tracks": [[plain(track_name(t)), [*t.totals.items()]] for t in profile.tracks],
        "hot": [[numbers[h.frame], h.seconds] for h in summary.hottest_lines(profile)[:_HOT_LINES]],
        "sources": [
            {
                "file": plain(shown_path(key[0])),
                "plugin": plain(key[1]),
                "generation": key[2],
                "library": is_library(key[0]),
                "lines": [[n, plain(t)] for n, t in sorted(profile.sources.get(key, {}).items())],
            }
            for key in keys
        ],
    }
