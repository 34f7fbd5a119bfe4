"""`--on ray:auto`, through a Ray actor on each node, which runs the relay as its child."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
from collections import Counter
from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.concurrency import threads
from hotplug.fleet.transports.machine import Machine, Options, last_line

_CHUNK_SIZE = 1 << 16
_START_SECONDS = 45.0
"""An actor needs a new worker process, which is slow to start on a busy node."""


def machines(address: str, options: Options) -> list[Machine]:
    ray = _connect(address)
    nodes = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    sharing, actor = Counter(nodes.values()), ray.remote(_actor_class())
    command, found = options.remote_command or "hotplug", []
    for node, ip in nodes.items():
        name = ip if sharing[ip] == 1 else f"{ip}/{node[:8]}"
        link = functools.partial(_ActorLink, ray, actor, node, options.remote_command)
        # Ray starts workers only where there is work, so the head often has none.
        found.append(Machine(name, command, link, may_be_idle=True, start_seconds=_START_SECONDS))
    return sorted(found, key=lambda machine: machine.name)


def _connect(address: str) -> Any:
    try:
        ray = importlib.import_module("ray")
    except ImportError:
        raise HotplugError("--on ray: needs Ray here too; install the cluster's version") from None
    if address == "local":
        raise HotplugError("ray:local would start a new cluster; give ray:auto or its address")
    try:
        ray.init(
            address, logging_level=logging.ERROR, log_to_driver=False, ignore_reinit_error=True
        )
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        why = str(error).strip().partition("\n")[0]
        raise HotplugError(f"cannot connect to the Ray cluster at {address!r} ({why})") from None
    return ray


def _actor_class() -> type:
    """Ray copies a local class to the nodes, so one that lacks hotplug can still say so."""

    class HotplugRelay:
        """Runs one relay. If the actor is killed, the relay's input ends, and so does the relay."""

        def __init__(self, command: str | None) -> None:
            import subprocess
            import sys

            program = [command] if command else [sys.executable, "-m", "hotplug"]
            pipe = subprocess.PIPE
            self.relay: Any = None
            try:
                self.relay = subprocess.Popen(
                    [*program, "relay"], stdin=pipe, stdout=pipe, stderr=pipe
                )
            except OSError as error:
                self.refusal = str(error.strerror).encode()

        def write(self, data: bytes) -> None:
            self.relay.stdin.write(data)
            self.relay.stdin.flush()

        def read(self) -> Any:
            return self.relay.stdout.read1(1 << 20) if self.relay else b""

        def ending(self) -> tuple[int, bytes]:
            if self.relay is None:
                return 127, self.refusal
            errors = self.relay.stderr.read(1 << 16)
            code = self.relay.wait()
            return 127 if b"No module named hotplug" in errors else code, errors

    return HotplugRelay


class _ActorLink:
    """A link through an actor. A thread for each direction copies between it and a pipe."""

    def __init__(self, ray: Any, actor: Any, node: str, command: str | None) -> None:
        strategies = importlib.import_module("ray.util.scheduling_strategies")
        there = strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        placed = actor.options(num_cpus=0, max_concurrency=2, scheduling_strategy=there)
        self._ray, self._actor = ray, placed.remote(command)
        self._code: int | None = None
        self._errors = b""
        (outgoing, self.input), (self.output, incoming) = os.pipe(), os.pipe()
        threads.spawn("ray-write", lambda: self._copy_out(outgoing))
        threads.spawn("ray-read", lambda: self._copy_in(incoming))

    def last_words(self) -> str:
        return last_line(self._errors)

    def ending(self) -> tuple[int | None, str]:
        return self._code, self.last_words()

    def abort(self) -> None:
        self._ray.kill(self._actor)

    def end(self) -> None:
        os.close(self.input)
        self.abort()

    def close(self) -> None:
        os.close(self.output)

    def _copy_out(self, descriptor: int) -> None:
        with open(descriptor, "rb", 0) as pipe, contextlib.suppress(self._ray.exceptions.RayError):
            while data := pipe.read(_CHUNK_SIZE):
                self._ray.get(self._actor.write.remote(data))

    def _copy_in(self, descriptor: int) -> None:
        with contextlib.suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
            try:
                while data := self._ray.get(self._actor.read.remote()):
                    pipe.write(data)
                    pipe.flush()
                self._code, self._errors = self._ray.get(self._actor.ending.remote())
            except self._ray.exceptions.RayError as error:
                self._errors = str(error).strip().partition("\n")[0].encode()
