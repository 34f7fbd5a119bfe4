"""The worker's side of `control/server/signature_ops.py`: sends its hook points to its parent."""

from __future__ import annotations

from hotplug.concurrency import locks
from hotplug.concurrency.scheduler import Task, Wait
from hotplug.control.server import signature_ops
from hotplug.control.server.endpoint import Endpoint
from hotplug.hooks.model.spec import Spec
from hotplug.host.engine import Engine, Service

_MAX_PER_REQUEST = 500


class Signatures(Service):
    """A service that sends the program's declarations, once this worker has a parent to tell."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sent: dict[str, Spec] = {}
        self._is_due = False
        engine.after_declaring.append(self._note_declaration)

    def follow(self, is_forked: bool) -> None:
        """Begin to send. A fork of a process that has the app has nothing to teach it."""
        engine = self._engine
        if is_forked and signature_ops.has_app(engine):
            return
        self._sent, self._is_due = {}, not is_forked
        if engine.service(Endpoint).parent:
            engine.runtime.scheduler.add(self._send_when_due())

    def _note_declaration(self) -> None:
        self._is_due = True
        self._engine.runtime.wake()

    def _declared(self) -> dict[str, Spec]:
        specs = self._engine.registry.current.specs
        return {name: spec for name, spec in specs.items() if signature_ops.is_programs(spec)}

    def _send_when_due(self) -> Task:
        engine = self._engine
        while not engine.is_stopping():
            if self._is_due:
                self._is_due, earlier, self._sent = False, self._sent, self._declared()
                if new := [spec for n, spec in self._sent.items() if earlier.get(n) is not spec]:
                    yield from _send(engine, new)
            yield Wait(lambda: self._is_due or engine.is_stopping())


def _send(engine: Engine, specs: list[Spec]) -> Task:
    """Send on another thread, and wait for that, so that declarations arrive in order."""
    done, described = locks.Flag(), list(map(signature_ops.describe, specs))

    def send() -> None:
        try:
            for first in range(0, len(described), _MAX_PER_REQUEST):
                some = described[first : first + _MAX_PER_REQUEST]
                engine.service(Endpoint).ask_parent("signatures", {"hookpoints": some})
        finally:
            done.set()
            engine.runtime.wake()

    engine.runtime.pool.submit(send, urgent=True)
    yield Wait(lambda: done.is_set() or engine.is_stopping())
