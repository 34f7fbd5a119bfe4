"""Tells a thread that has nothing to do from one that works, or waits for something slow."""

from __future__ import annotations

from collections.abc import Sequence

from hotplug.base.paths import in_stdlib
from hotplug.instruments.profile.model import Frame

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


def waits_for_cpu(native_id: int | None) -> bool:
    """Whether Linux lists a thread as runnable, and so not asleep."""
    try:
        with open(f"/proc/self/task/{native_id}/stat", "rb", buffering=0) as stream:
            return stream.read(128).rpartition(b") ")[2].startswith(b"R")
    except OSError:
        return False
