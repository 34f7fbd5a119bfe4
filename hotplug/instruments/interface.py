"""What an instrument is. The built-in ones and those in plugins follow the same contract.

Each attachment makes one instance, from the user's options as keyword arguments, and gives it a
thread of its own. That thread calls `start`, then `tick` every `interval` seconds, and at the end
`stop` and `result`. So these four never overlap, and need no lock among themselves.

    streams (trace, top)    calls `session.emit(item)`, from any thread
    one shot (stacks)       has `duration = 0`, and does its work in `result`
    sums up (profile)       gathers in `tick`, and returns the whole from `result`

An exception in any of the four detaches the instrument and goes to whoever attached it. Code that
runs on the program's threads must go through `session.guard`, or catch its own errors and call
`session.fail`. Items and results cross the control socket, so they are made of what JSON has, and
they hold no frame, function or generation.
"""

from __future__ import annotations

import functools
import math
from _queue import SimpleQueue
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, ParamSpec, TypeVar

from hotplug.base import exceptions, reports
from hotplug.base.errors import HotplugError, UsageError

if TYPE_CHECKING:
    from hotplug.host.engine import Engine

P = ParamSpec("P")
R = TypeVar("R")
Ending = Literal["time", "count", "done", "detached", "stopped", "fault"]
"""Why an instrument detached: a limit, its own choice, its user's, the host's stop, or an error."""

MAX_ITEMS = 10_000
"""How many items may wait for their reader. Later ones are counted and dropped."""


class Instrument:
    """Subclass this. `__init__` takes the options and checks them, but changes nothing yet."""

    duration: float | None = 10.0
    """Seconds until it detaches, unless the user gives `duration=`. `None` is no limit."""
    count: int | None = None
    """Items until it detaches, unless the user gives `count=`. `None` is no limit."""
    interval: float | None = None
    """Seconds of rest before each `tick`, read anew each time. `None` is no ticks."""
    claims: ClassVar[dict[str, str]] = {}
    """What only one instrument in a process can use at a time: a name for it, and the reason.

    For example `{"tracemalloc": "a process has only one tracemalloc"}`. A second instrument with
    the same claim is refused with that reason. With no claims, any number can attach at once.
    """

    def start(self, session: Session) -> None:
        """Begin to measure. To refuse, raise `HotplugError` with the cause and the next step."""

    def tick(self) -> None:
        """Take one reading."""

    def stop(self) -> None:
        """Put back all that `start` changed. Runs once, also if `start` or `tick` raised."""

    def result(self) -> Any:
        """Return what was measured. It runs after `stop`, unless there was a fault."""

    def after_fork(self) -> None:
        """Clean up in a forked child, on its only thread, in place of `stop` and `result`.

        The attachment belongs to the parent. Another of its threads may have held a lock.
        """
        self.stop()


class Session:
    """An instrument's way back to its attachment.

    Its methods take no lock, so any thread may call them at any point, even a trace callback.
    """

    def __init__(self, engine: Engine, name: str, count: int | None) -> None:
        self.engine = engine
        self.name = name
        self.active = True
        """False from the moment that the end is decided, which is before `stop` runs."""
        self.error: HotplugError | None = None
        self.dropped = 0
        self.items: SimpleQueue[Any] = SimpleQueue()
        self.endings: SimpleQueue[Ending] = SimpleQueue()
        self.deadline = math.inf
        """When the time is up, by `time.monotonic`. Set once `start` has returned."""
        self.count = count
        """The limit on items, or `None`."""
        self._numbers = iter(range(1, 2**62))  # `next` on this is one atomic step.

    def emit(self, item: Any) -> None:
        """Send an item to the reader now. The last one that `count` allows ends the session."""
        number = next(self._numbers)
        if self.count is not None and number > self.count:
            return
        if self.items.qsize() < MAX_ITEMS:
            self.items.put(item)
        else:
            self.dropped += 1
        if number == self.count:
            self.finish("count")

    def finish(self, ending: Ending = "done") -> None:
        """Detach before the limit. Returns at once."""
        self.active = False
        self.endings.put(ending)

    def fail(self, error: BaseException) -> None:
        """Detach because of this error. Only its text is kept, and only the first error's."""
        self.error = self.error or explain(self.name, error)
        self.finish("fault")

    def guard(self, function: Callable[P, R]) -> Callable[P, R | None]:
        """Wrap a callback that the program's threads will run.

        An error in it detaches the instrument instead of reaching the program, and after the end
        it does nothing. The program's own `KeyboardInterrupt` and `SystemExit` pass.
        """

        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> R | None:
            try:
                return function(*args, **kwargs) if self.active else None
            except Exception as error:
                self.fail(error)
                return None

        return guarded


def explain(name: str, error: BaseException) -> HotplugError:
    """Return an instrument's error as one that holds no traceback, and so no generation."""
    if exceptions.is_a(error, HotplugError):
        kind = UsageError if exceptions.is_a(error, UsageError) else HotplugError
        return kind(exceptions.message(error))
    headline = f"the instrument {name!r} failed and was detached; the program carries on"
    return HotplugError(reports.render(headline, reports.from_error(error)))
