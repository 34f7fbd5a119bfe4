"""Attaches instruments, runs each on its own thread, and detaches it whatever happens.

Only an attachment's thread touches its instrument. Others ask for the end through the session's
queue, and learn of it through `_ended`. `_lock` guards the list of all that are attached.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from _queue import Empty
from collections.abc import Iterator
from types import FunctionType
from typing import Any, Self

from hotplug.base import log, paths
from hotplug.base.errors import HotplugError, UsageError
from hotplug.concurrency import locks, sigterm, threads
from hotplug.hooks.model.provider import owner_of
from hotplug.host.engine import Engine, Service
from hotplug.instruments import lookup
from hotplug.instruments.interface import Ending, Instrument, Session

_END = object()
_STOP_TIMEOUT = 10.0
_lock = locks.native_rlock()
_attached: list[Attachment] = []
"""The attachments of every host, because a claim is on the whole process."""


def attach(engine: Engine, name: str, /, **options: Any) -> Attachment:
    """Attach an instrument, and return once it measures.

    `duration` (seconds) and `count` (items) replace its limits: `None` keeps its own, and
    `math.inf` lifts one. The other options go to its class.
    """
    duration, count = options.pop("duration", None), options.pop("count", None)
    _check_limit("duration", duration, "seconds")
    _check_limit("count", count, "items")
    threads.mend_main_id()
    # The first use of this imports sysconfig and takes its lock. If that happened later, in a
    # callback on one of the program's threads, a child that was forked meanwhile would hang.
    paths.in_stdlib("")
    instrument = lookup.make(lookup.find(engine, name, options), name, options)
    attachment = Attachment(engine, name, instrument, duration, count)
    engine.service(Attachments).add(attachment)
    attachment._begin()
    return attachment


class Attachment:
    """One instrument, from its attaching to its result. In `with`, it detaches at the end."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        instrument: Instrument,
        duration: float | None,
        count: float | None,
    ) -> None:
        self.name = name
        self.duration = _limit(duration, instrument.duration)
        """Its limit in seconds, or `None`."""
        self.ending: Ending | None = None
        """Why it detached; `None` until it has."""
        most = _limit(count, instrument.count)
        self._session = Session(engine, name, None if most is None else math.ceil(most))
        self._claims = dict(instrument.claims)
        self._instrument: Instrument | None = instrument
        self._tokens = _tokens_of(instrument)
        self._result: Any = None
        self._started, self._ended = locks.Flag(), locks.Flag()

    def __repr__(self) -> str:
        return f"<Attachment {self.name!r}, {'attached' if self.is_attached else 'detached'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def __iter__(self) -> Iterator[Any]:
        """Each item as it comes, until the instrument has detached."""
        while True:
            was_attached = self.is_attached
            yield from self.take(None)
            if not was_attached:
                return

    @property
    def is_attached(self) -> bool:
        return not self._ended.is_set()

    @property
    def dropped(self) -> int:
        """How many items were lost because nobody read them in time."""
        return self._session.dropped

    @property
    def result(self) -> Any:
        """Wait for the end, and return what was measured. Raises if the instrument failed."""
        self._ended.wait()
        if self._session.error:
            raise self._session.error
        return self._result

    def take(self, timeout: float | None = 0, most: int | None = None) -> list[Any]:
        """Return the items that have come. While attached, wait up to `timeout` for the first."""
        if most is not None and most < 1:
            return []
        queue, items = self._session.items, []
        with contextlib.suppress(Empty):
            items.append(queue.get(self.is_attached, timeout))
            more = queue.qsize() if most is None else min(queue.qsize(), most - 1)
            items.extend(queue.get_nowait() for _ in range(more))
        return [item for item in items if item is not _END]

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for it to detach by itself, and say whether it has."""
        return self._ended.wait(timeout)

    def cancel(self) -> None:
        """Ask it to detach, without waiting."""
        self._session.finish("detached")

    def detach(self) -> Any:
        """Detach now, and return `result`. Harmless if it has already detached."""
        self.cancel()
        return self.result

    def _begin(self) -> None:
        try:
            threads.spawn(f"instrument-{self.name}", self._run)
        except RuntimeError as error:  # The process cannot have another thread.
            self._session.fail(error)
            self._close("fault")
        try:
            self._started.wait()
        except BaseException:
            self.cancel()
            raise
        if self._session.error:
            self.detach()

    def _run(self) -> None:
        instrument, session = self._instrument, self._session
        ending: Ending = "fault"
        assert instrument is not None
        with self._containing():
            instrument.start(session)
            self._started.set()
            ending = self._tick_until_end(instrument)
        session.active = False
        with self._containing():
            instrument.stop()
        if session.error is None:
            with self._containing():
                self._result = instrument.result()
        del instrument
        self._close("fault" if session.error else ending)

    @contextlib.contextmanager
    def _containing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._session.fail(error)

    def _tick_until_end(self, instrument: Instrument) -> Ending:
        if self.duration is not None:
            self._session.deadline = time.monotonic() + self.duration
        while True:
            left = min(self._session.deadline - time.monotonic(), threading.TIMEOUT_MAX / 2)
            interval = math.inf if instrument.interval is None else instrument.interval
            try:
                return self._session.endings.get(timeout=max(min(interval, left), 0))
            except Empty:
                if interval > left:
                    return "time"
            instrument.tick()

    def _close(self, ending: Ending) -> None:
        self.ending, self._instrument, self._tokens = ending, None, []
        self._session.engine.service(Attachments).remove(self)
        self._ended.set()
        self._session.items.put(_END)
        self._started.set()

    def _abandon(self) -> None:
        """End the attachment in a forked child, where its thread does not exist."""
        self._session.active = False
        if self._instrument is not None:
            with self._containing():
                self._instrument.after_fork()
        self._started, self._ended = locks.Flag(), locks.Flag()
        self._close("stopped")


class Attachments(Service):
    """The host's service that lists its attachments, and ends them when the host stops."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stopped = False

    def add(self, new: Attachment) -> None:
        with _lock:
            if self._stopped:
                raise HotplugError(f"cannot attach {new.name!r}: the host is stopping")
            for other in _attached:
                for claim in new._claims.keys() & other._claims.keys():
                    raise HotplugError(
                        f"cannot attach {new.name!r} while {other.name!r} is attached: "
                        f"{new._claims[claim]}; wait for that one to end, or stop it"
                    )
            _attached.append(new)
            sigterm.catch()  # The client is to get the results so far.
            self._publish()

    def remove(self, attachment: Attachment) -> None:
        with _lock:
            _attached[:] = [each for each in _attached if each is not attachment]
            self._publish()

    def stop(self) -> None:
        with _lock:
            self._stopped, own = True, self._own()
        for attachment in own:
            attachment._session.finish("stopped")
        for attachment in own:
            if not attachment.wait(_STOP_TIMEOUT):
                log.warning(f"the instrument {attachment.name!r} does not stop; leaving it behind")

    def after_fork(self) -> None:
        global _lock
        _lock = locks.native_rlock()
        for attachment in self._own():
            attachment._abandon()

    def _own(self) -> list[Attachment]:
        return [each for each in _attached if each._session.engine is self._engine]

    def _publish(self) -> None:
        self._engine.instruments = [each.name for each in self._own()]


def _tokens_of(instrument: Instrument) -> list[object]:
    """Return the tokens of the generations that define an instrument.

    An attachment holds them as a call under way does, so that those plugins' clean-ups wait for it.
    """
    methods = (value for kind in type(instrument).__mro__ for value in vars(kind).values())
    owners = {owner_of(method) for method in methods if isinstance(method, FunctionType)}
    return [owner.token for owner in owners if owner]


def _check_limit(option: str, value: object, unit: str) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if value is not None and not (is_number and value > 0):  # type: ignore[operator]
        raise UsageError(f"{option} must be a number of {unit} above 0, not {value!r}")


def _limit(given: float | None, default: float | None) -> float | None:
    limit = default if given is None else given
    return None if limit == math.inf else limit
