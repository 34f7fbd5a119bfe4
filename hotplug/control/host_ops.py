"""The operations behind `status`, `events`, `reload` and the other commands that steer a host."""

from __future__ import annotations

from hotplug.control.post import Post
from hotplug.control.request import Request
from hotplug.host.engine import Engine


def status(engine: Engine, request: Request) -> object:
    return engine.service(Post).status().as_json()
