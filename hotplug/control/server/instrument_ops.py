"""The one operation that serves every instrument.

args:  {"name": "profile", "options": {"duration": 5}}
data:  {"attached": SECONDS or null} once, and then {"items": [...]} as they come
done:  {"result": ..., "ending": "time", "dropped": 0}
"""

from __future__ import annotations

from typing import Any

from hotplug.control.server.request import Request
from hotplug.host.engine import Engine
from hotplug.instruments.attachment import attach
from hotplug.instruments.trimming import giving_back
from hotplug.instruments.wire import to_wire

_POLL_INTERVAL = 0.1
"""How often the handler checks that its client still wants the instrument."""
_BATCH = 64
"""The most items in one message. The allocator would keep the megabytes of a whole backlog."""


@giving_back()
def handle(engine: Engine, request: Request) -> dict[str, Any]:
    name = request.get("name", str)
    attachment = attach(engine, name, **request.get("options", dict, {}))
    try:
        request.send({"attached": attachment.duration})
        while True:
            was_attached = attachment.is_attached
            # At the end, send everything at once: an exiting program waits only a moment, and
            # each message has to wait for the GIL.
            if items := attachment.take(
                _POLL_INTERVAL, None if request.ending.is_set() else _BATCH
            ):
                request.send({"items": to_wire(name, items)})
            elif not was_attached:
                break
            if request.ending.is_set():
                attachment.cancel()
    finally:
        attachment.cancel()
    result = None if request.gone else to_wire(name, attachment.result)
    return {"result": result, "ending": attachment.ending, "dropped": attachment.dropped}
