"""One plugin's entry in the state folder: its format, and how several processes' changes add up."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hotplug.host.state import history
from hotplug.host.state.history import GoodSource
from hotplug.host.state.overrides import MAX_REJECTIONS, Rejection
from hotplug.sources.packing import MALFORMED, Packed, expect

_DIGEST = re.compile(rb"[0-9a-f]{64}")


class Damaged(Exception):
    """A file is not what hotplug wrote."""


class StoredRollback(NamedTuple):
    """An operator's rollback, by digests alone."""

    source: GoodSource
    over: dict[str, str]
    """This has the digest that each unit had on disk at the time, or "" if it was absent."""


class StoredRejection(NamedTuple):
    """A rejection of a change to N plugins is in N entries, so its N digests are in one blob."""

    own: Rejection
    """This has the digest of its own plugin alone."""
    blob: str


class Entry(NamedTuple):
    """What is stored of one plugin. Its sources have no `units`, as `contents` describes those."""

    plugin: str
    history: list[GoodSource]
    is_disabled: bool = False
    rollback: StoredRollback | None = None
    rejections: tuple[StoredRejection, ...] = ()
    contents: Mapping[str, Packed] = {}
    """This has the packed units of each source, by the source's digest."""

    @property
    def has_overrides(self) -> bool:
        return bool(self.is_disabled or self.rollback or self.rejections)

    @property
    def is_empty(self) -> bool:
        return not (self.history or self.has_overrides)

    def with_history(self, sources: list[GoodSource]) -> Entry:
        """Return this entry with another history, and without the contents that it has lost."""
        kept = [*sources, self.rollback.source] if self.rollback else sources
        digests = (each.sha256 for each in kept if each.sha256 in self.contents)
        return self._replace(history=sources, contents={it: self.contents[it] for it in digests})


def merged(stored: Entry, before: Entry, now: Entry) -> Entry:
    """Apply to `stored` what one process has changed since `before`, and nothing else.

    So a process cannot undo what another has stored merely by never having heard of it.
    """
    ended = [each.blob for each in before.rejections if each not in now.rejections]
    begun = [each for each in now.rejections if each not in before.rejections]
    replaced = ended + [each.blob for each in begun]
    rejections = [each for each in stored.rejections if each.blob not in replaced] + begun
    return Entry(
        now.plugin,
        [],
        stored.is_disabled if now.is_disabled == before.is_disabled else now.is_disabled,
        stored.rollback if now.rollback == before.rollback else now.rollback,
        tuple(rejections[-MAX_REJECTIONS:]),
        {**stored.contents, **now.contents},
    ).with_history(_merged_history(stored.history, before.history, now.history))


def _merged_history(
    stored: list[GoodSource], before: list[GoodSource], now: list[GoodSource]
) -> list[GoodSource]:
    """A step that another process has stored already is left out, or a slow one would reorder."""
    dropped = {each.sha256 for each in before} - {each.sha256 for each in now}
    stored = [each for each in stored if each.sha256 not in dropped]
    previous = before[-1].sha256 if before else ""
    for source in (each for each in now if each not in before):
        places = {each.sha256: place for place, each in enumerate(stored)}
        if places.get(source.sha256, -1) <= places.get(previous, -1):
            stored = history.joined(stored, [source])
        previous = source.sha256
    return stored


def render(entry: Entry) -> bytes:
    rollback = entry.rollback
    content = {
        "history": list(map(_render_source, entry.history)),
        "disabled": entry.is_disabled,
        "rollback": rollback and {"to": _render_source(rollback.source), "over": rollback.over},
        "rejections": [each.own.as_json() | {"blob": each.blob} for each in entry.rejections],
        "contents": entry.contents,
    }
    return json.dumps(content, sort_keys=True).encode()


def parse(plugin: str, data: bytes) -> Entry:
    """Raises `Damaged`. The contents are checked only when they are unpacked."""
    try:
        content = json.loads(data.decode())
        return Entry(
            plugin,
            [_parse_source(plugin, each) for each in expect(list, content["history"])],
            expect(bool, content["disabled"]),
            _parse_rollback(plugin, content["rollback"]),
            tuple(map(_parse_rejection, expect(list, content["rejections"]))),
            expect(dict, content["contents"]),
        )
    except MALFORMED:
        raise Damaged from None


def digests_in(data: bytes) -> set[str]:
    """Return every blob that a line may refer to, whatever its version and even if damaged."""
    return {digest.decode() for digest in _DIGEST.findall(data)}


def _render_source(source: GoodSource) -> dict[str, Any]:
    own = {"sha256": source.sha256, "plugin_sha256": source.plugin_sha256}
    return own | {"units": source.digests, "time": source.time}


def _parse_source(plugin: str, fields: dict[str, Any]) -> GoodSource:
    digests, time = parse_digests(fields["units"]), fields["time"]
    if plugin not in digests:
        raise ValueError
    whole, own = expect(str, fields["sha256"]), expect(str, fields["plugin_sha256"])
    return GoodSource(whole, own, digests, None if time is None else history.checked_time(time), {})


def _parse_rollback(plugin: str, fields: dict[str, Any] | None) -> StoredRollback | None:
    if fields is None:
        return None
    return StoredRollback(_parse_source(plugin, fields["to"]), parse_digests(fields["over"]))


def _parse_rejection(fields: dict[str, Any]) -> StoredRejection:
    return StoredRejection(Rejection.from_json(fields), expect(str, fields["blob"]))


def parse_digests(fields: dict[str, Any]) -> dict[str, str]:
    return {name: expect(str, digest) for name, digest in fields.items()}
