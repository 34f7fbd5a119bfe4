"""Lets one thread see where another's code is, also if gevent has switched away from that code."""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from types import FrameType

from hotplug.base import reports
from hotplug.concurrency import gevent_compat, threads


class ThreadHandle:
    """Of the thread that makes it, and under gevent of that greenlet."""

    def __init__(self) -> None:
        self.thread, self._ident = threads.thread_id(), threading.get_ident()
        greenlet = gevent_compat.current_greenlet()
        self._greenlet = None if greenlet is None else weakref.ref(greenlet)
        """Weak: free-threaded greenlet crashes on one that is still held when its thread ends."""

    def is_here(self) -> bool:
        return self._ident == threading.get_ident()

    def running(self) -> FrameType | None:
        """The frame that an interrupt of its thread would reach."""
        return sys._current_frames().get(self.thread)

    def frame(self) -> FrameType | None:
        """Its innermost frame, whether that runs or waits."""
        return getattr(self._greenlet and self._greenlet(), "gr_frame", None) or self.running()

    def places(self) -> list[reports.Place]:
        """Its stack, outermost first."""
        frame = self.frame()
        return reports.places(traceback.walk_stack(frame))[::-1] if frame else []
