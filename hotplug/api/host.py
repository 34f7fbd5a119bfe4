"""`Host`: the public face of a plugin host."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from hotplug.api import signal_handlers, startup
from hotplug.base import log
from hotplug.base.errors import HotplugError, UsageError
from hotplug.concurrency import threads
from hotplug.concurrency.event_loop import running_loop
from hotplug.concurrency.locks import PollingLock
from hotplug.health.model import MAX_ERRORS, Health, error_share
from hotplug.hooks.declare import HookPointDecorator
from hotplug.hooks.registry import Registry
from hotplug.host import operations
from hotplug.host.engine import Engine
from hotplug.host.events import Event, EventLog
from hotplug.host.shutdown import call_gate, exit_handlers
from hotplug.host.state import settings, status
from hotplug.host.state.status import HostStatus
from hotplug.sources.trust import Trust
from hotplug.workers import hosts

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from hotplug.instruments.attachment import Attachment
    from hotplug.tuning.results import Tuning

PathLike = str | os.PathLike[str]
T = TypeVar("T")


def given_settings(folders: tuple[PathLike, ...], named: dict[str, Any]) -> dict[str, Any]:
    if folders and "plugins" in named:
        raise UsageError("give folders by position or as plugins=, not both")
    return {"plugins": folders, **named} if folders else named


class Host:
    """Loads the plugins in some folders, and keeps them as they are on disk.

    Its hook points are declared with `host.hookpoint`. It does nothing until `start()` or `with`.
    """

    def __init__(self, /, *folders: PathLike, **named: Any) -> None:
        self._configure(settings.resolve(given_settings(folders, named)))
        self.hookpoint = HookPointDecorator(Registry())
        self._event_log = EventLog()
        self._loads_only = False
        """If this is set, a start loads each plugin once, but runs no job and opens no socket."""
        self._engine: Engine | None = None
        self._stopping: list[Engine] = []
        """These engines have stopped, and their clean-ups have yet to end."""
        self._finished: Engine | None = None
        """After `finish`, this engine's plugins go on answering."""
        self._lock = PollingLock()

    def _configure(self, chosen: settings.Settings) -> None:
        self.settings = chosen
        self._trust = Trust(chosen.allow_world_writable, chosen.allowed_signers, chosen.identity)
        self._decryptors: dict[str, tuple[Callable[[bytes, Any], bytes], Any]] = {}
        """They are kept here to be sent to spawned workers."""

    def __repr__(self) -> str:
        return f"<Host {self.name!r}, {'running' if self._engine else 'not running'}>"

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        import asyncio

        self.use_loop(asyncio.get_running_loop())
        return await asyncio.to_thread(self.start)

    async def __aexit__(self, *_: object) -> None:
        import asyncio

        await asyncio.to_thread(self.stop)

    @property
    def name(self) -> str:
        folder, file = os.path.split(sys.argv[0] if sys.argv else "")
        program = os.path.basename(folder) if file == "__main__.py" else file
        return self.settings.name or program or "python"

    @property
    def is_running(self) -> bool:
        return self._engine is not None

    @property
    def events(self) -> list[Event]:
        """The last 1,000 events, oldest first."""
        return list(self._event_log.history.copy())

    def start(self) -> Self:
        """Load every plugin on this thread, and then follow changes. Harmless if it runs."""
        with self._lock:
            if self._engine is None:
                self._unload_finished()
                log.verbose |= self.settings.verbose
                self._engine = Engine(
                    self.name, self.settings, self.hookpoint.registry, self._event_log, self._trust
                )
                exit_handlers.register(self.finish, self.settings.drain_timeout)
                earlier = set(threading.enumerate())
                try:
                    startup.start(self, self._engine, self._loads_only)
                except BaseException:
                    self.stop()
                    raise
                exit_handlers.watch_threads(
                    {t for t in threading.enumerate() if not t.daemon} - earlier
                )
        return self

    def stop(self) -> None:
        """Unload every plugin, and run the clean-ups.

        Inside a hook call, a callback or the event loop, clean-ups that would have to wait for
        this very thread finish after `stop` has returned.
        """
        with self._lock:
            engine, self._engine = self._engine, None
            if engine is None:
                return
            self._stopping.append(engine)
            engine.stop()
        loop = running_loop()
        if call_gate.is_inside_call() or threads.is_ours():
            with contextlib.suppress(RuntimeError):  # With no thread, they run at exit.
                threads.spawn("shutdown", self._finish_stopping)
        elif loop is None or engine.runtime.try_clean_up():
            self._finish_stopping()
        else:
            loop.run_in_executor(None, self._finish_stopping)  # `asyncio.run` waits for this.

    def sync(self) -> None:
        """Scan now, and return once all that is on disk is live or reported."""
        self._command(Engine.sync, None, merge_as="sync")

    def status(self) -> HostStatus:
        engine = self._engine
        return engine.status() if engine else status.of_host(self.name, "off", [], [], [])

    def health(self, *, ready: bool = False, max_errors: float = MAX_ERRORS) -> Health:
        """Say what is wrong in this process. It is cheap enough to call in a route."""
        from hotplug.health.checks import check

        return check(self._engine, error_share(max_errors), ready)

    def add_folder(self, path: PathLike) -> None:
        """Load another folder's plugins too. On a running host, returns once they are live."""
        folders = settings.from_arguments({"plugins": (*self.settings.plugins, path)})
        self.settings = self.settings._replace(**folders)
        if engine := self._engine:
            engine.catalog.add_folder(settings.from_arguments({"plugins": path})["plugins"][0])
            self._command(Engine.rescan, None)

    def use_loop(self, loop: AbstractEventLoop) -> None:
        """Run plugins' async callbacks on this loop."""
        if not hasattr(loop, "call_soon_threadsafe"):
            raise UsageError(f"use_loop needs an asyncio event loop, not {loop!r}")
        self.hookpoint.registry.loop.use(loop)

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call `callback(event)` for each load, unload and problem. Returns how to unsubscribe."""
        if not callable(callback):
            raise UsageError(f"subscribe needs a function, not {callback!r}")
        self._event_log.subscribers = [*self._event_log.subscribers, callback]

        def unsubscribe() -> None:
            others = [each for each in self._event_log.subscribers if each is not callback]
            self._event_log.subscribers = others

        return unsubscribe

    def reload(self, name: str | None = None) -> bool:
        """Apply what is on disk; load `name` even if unchanged. False if a load failed."""
        return self._command(
            lambda engine: operations.reload(engine, name), True, merge_as=("reload", name)
        )

    def rollback(self, name: str, to: str | None = None) -> None:
        """Load the previous good source as a new generation, until the file changes again.

        `to` chooses another source that has served, by its SHA-256 or the start of that.
        Without it, a rollback during a trial rejects the candidate instead.
        """
        self._command(lambda engine: operations.rollback(engine, name, to), None)

    def promote(self, name: str, *, force: bool = False) -> bool:
        """End a trial now, or with `force` overrule a rejection. False if it is not live then."""
        return self._command(lambda engine: operations.promote(engine, name, force), True)

    def disable(self, name: str) -> None:
        """Unload a plugin without touching its file."""
        self._command(lambda engine: operations.disable(engine, name), None)

    def enable(self, name: str) -> bool:
        """Undo `disable`. False if the plugin then fails to load."""
        return self._command(lambda engine: operations.enable(engine, name), True)

    def attach(self, instrument: str, /, **options: Any) -> Attachment:
        """Attach an instrument to this process, until its limit or its `detach()`."""
        from hotplug.instruments.attachment import attach

        return attach(self._running(), instrument, **options)

    def tune(
        self, hookpoint: Callable[..., Any], inputs: Iterable[tuple[Any, ...]], **options: Any
    ) -> Tuning:
        """Race a hook point's strategies on these argument tuples, and route to the winners."""
        from hotplug.tuning.tuner import tune

        return tune(self._running(), hookpoint, inputs, **options)

    def register_decryptor(
        self, suffix: str, func: Callable[[bytes, Any], bytes], key: Any
    ) -> None:
        """Also load `NAME.py.SUFFIX` files, as `func(data, key)` decrypts them."""
        self._trust.register_decryptor(suffix, func, key)
        self._decryptors[suffix.removeprefix(".")] = (func, key)
        if self._engine:
            self._command(Engine.rescan, None)

    def update_key(self, suffix: str, key: Any) -> None:
        """Change a decryptor's key, and try its files again."""
        self._trust.update_key(suffix, key)
        if (suffix := suffix.removeprefix(".")) in self._decryptors:
            self._decryptors[suffix] = (self._decryptors[suffix][0], key)
        if self._engine:
            self._command(Engine.rescan, None)

    def _running(self) -> Engine:
        if self._engine is None:
            raise HotplugError("the host is not running; call start() first")
        return self._engine

    def finish(self) -> None:
        """Run the clean-ups of a process that is ending. Unlike `stop`, plugins go on answering."""
        # This takes no lock, because SIGTERM may arrive while the main thread is in `start`.
        engine, self._engine = self._engine, None
        if engine:
            self._stopping.append(engine)
            self._finished = engine
            engine.finish(signalled=exit_handlers.is_terminating())
        self._finish_stopping()

    def _unload_finished(self) -> None:
        """Take out the plugins that `finish` has left answering, so that a start doubles none."""
        if self._finished and exit_handlers.is_terminating():
            raise HotplugError("the process is ending on SIGTERM, so the host cannot start again")
        engine, self._finished = self._finished, None
        if engine:
            engine.stop()

    def _command(
        self, command: Callable[[Engine], T], if_unfinished: T, merge_as: Hashable = None
    ) -> T:
        engine = self._running()

        def run() -> T:
            try:
                return command(engine)
            finally:
                engine.flush()

        return signal_handlers.run_command(engine, run, if_unfinished, merge_as)

    def _after_fork(self) -> None:
        self._lock.after_fork()
        self._stopping.clear()

    def _finish_stopping(self) -> None:
        for engine in list(self._stopping):
            engine.runtime.clean_up()
            with contextlib.suppress(ValueError):
                self._stopping.remove(engine)
        if self._engine is None:
            exit_handlers.unregister(self.finish)
            hosts.running.pop(self, None)
