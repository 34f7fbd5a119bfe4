"""Lets one thread see where another's code is, also if gevent has switched away from that code."""

from __future__ import annotations

import sys
import traceback
import weakref
from types import FrameType

from hotplug.base import reports
from hotplug.concurrency import gevent_compat, threads


class ThreadHandle:
    """A handle on the thread that makes it and, under gevent, on that greenlet."""

    def __init__(self) -> None:
        self.thread, self._task = threads.thread_id(), threads.task_id()
        greenlet = gevent_compat.current_greenlet()
        self._greenlet = None if greenlet is None else weakref.ref(greenlet)

    def is_here(self) -> bool:
        return self._task == threads.task_id()

    def running(self) -> FrameType | None:
        """Return the frame that an interrupt of its thread would reach."""
        return sys._current_frames().get(self.thread)

    def frame(self) -> FrameType | None:
        """Return its innermost frame, whether that runs or waits."""
        return getattr(self._greenlet and self._greenlet(), "gr_frame", None) or self.running()

    def places(self) -> list[reports.Place]:
        """Return its stack, outermost first."""
        frame = self.frame()
        return reports.places(traceback.walk_stack(frame))[::-1] if frame else []
