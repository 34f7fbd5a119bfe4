"""Tells a thread that has nothing to do from one that works, or waits for something slow."""

from __future__ import annotations

from collections.abc import Sequence

from hotplug.base.paths import in_stdlib
from hotplug.instruments.profile.model import Frame
from hotplug.instruments.stack.snapshot import RawFrame

_BLOCKING = {"threading.py:Condition.wait", "threading.py:Thread._wait_for_tstate_lock"}
_FOR_WORK = {
    "threading.py:Event.wait",
    "threading.py:Thread.join",
    "threading.py:_shutdown",
    "queue.py:Queue.get",
    "socket.py:socket.accept",
    "concurrent/futures/thread.py:_worker",
    "multiprocessing/popen_fork.py:Popen.poll",
    "multiprocessing/synchronize.py:SemLock.__enter__",
    "multiprocessing/connection.py:Connection._recv",
    "multiprocessing/synchronize.py:Condition.wait",
    "gevent/hub.py:Hub.run",
    "gevent/_threading.py:_Condition.wait",
    "gunicorn/arbiter.py:Arbiter.wait_for_signals",
    "gunicorn/workers/sync.py:SyncWorker.wait",
}
_LOOPS_IN_C = {"Runner.run": "asyncio.runners", "Hub.run": "gevent.hub"}
"""The functions that call a loop which is written in C, and their modules."""


def waits_for_work(frames: Sequence[Frame]) -> bool:
    """Whether a stack ends in one of the well-known ways to wait for the next job."""
    for frame in reversed(frames):
        place = (
            f"{in_stdlib(frame.file) or frame.file.rpartition('-packages/')[2]}:{frame.function}"
        )
        if place not in _BLOCKING:
            is_select = place.startswith("selectors.py:") and place.endswith(".select")
            return is_select or place in _FOR_WORK
    return True


def is_idle_loop(raw_frames: Sequence[RawFrame]) -> bool:
    """Whether a stack ends in an event loop that runs no task: asyncio's, uvloop's or gevent's."""
    top, caller = [*(frame[1].co_qualname for frame in raw_frames[:2]), "", ""][:2]
    if top.endswith(".select"):
        return caller == "BaseEventLoop._run_once"
    return top in _LOOPS_IN_C and raw_frames[0][2].get("__name__") == _LOOPS_IN_C[top]


def waits_for_cpu(native_id: int | None) -> bool:
    """Whether Linux lists a thread as runnable, and so not asleep."""
    try:
        with open(f"/proc/self/task/{native_id}/stat", "rb", buffering=0) as stream:
            return stream.read(128).rpartition(b") ")[2].startswith(b"R")
    except OSError:
        return False
