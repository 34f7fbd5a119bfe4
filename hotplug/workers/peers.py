"""Lets a host send requests to the other processes of its program, as a command would."""

from __future__ import annotations

from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.control import client, discovery
from hotplug.control.server.endpoint import Endpoint
from hotplug.host.engine import Engine

_SILENCE_TIMEOUT = 5.0


class ProgramPeers:
    """The other processes of a host's program, as far as they have control sockets."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._endpoint = engine, engine.service(Endpoint)

    def exist(self) -> bool:
        """Whether the program has other processes now, or has had any that it may start again."""
        role = self._engine.role
        return role.is_worker or role.has_forked or bool(self._others())

    def ask(self, op: str, args: dict[str, Any], everyone: bool) -> list[Any]:
        others = self._others()
        program = client.Program(others if everyone else others[:1])
        return list(client.ask(program, op, args, silence=_SILENCE_TIMEOUT).results.values())

    def _others(self) -> list[discovery.ProcessInfo]:
        endpoint = self._endpoint
        try:
            running = discovery.running() if self._engine.settings.control else []
        except HotplugError:
            return []  # The runtime folder is unusable, which opening the socket has reported.
        return [
            it for it in running if it.program == endpoint.program and it.socket != endpoint.socket
        ]
