"""Holds back the hook calls that begin after SIGTERM, while the clean-ups run.

Left to its default, the signal would have ended the process before those calls. They must neither
reach a generation that has been cleaned up, nor get no answer, which would let a guard fail open.
So they wait for the end, and raise if it is slow to come.
"""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.concurrency import threads
from hotplug.concurrency.event_loop import running_loop
from hotplug.hooks.dispatch import call_sites, pinning
from hotplug.host.lifecycle import callbacks

WAIT = 2.0
_ENDING = "the process is ending on SIGTERM, and its plugins are being cleaned up"


def is_inside_call() -> bool:
    """Whether this thread holds tokens, and so cannot wait for generations to drain."""
    frames = traceback.walk_stack(sys._getframe())
    return pinning.is_pinned() or any(call_sites.holds_tokens(f.f_code) for f, _ in frames)


def held_back(call: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """Return what takes the place of a generated call after SIGTERM."""

    def plain(*arguments: object) -> Any:
        if _must_pass():
            return call(*arguments)
        if running_loop() is None:  # A loop has to go on, for the async clean-ups.
            time.sleep(WAIT)
        raise HotplugError(_ENDING)

    async def awaited(*arguments: object) -> Any:
        if _must_pass() or running_loop() is None:
            return await call(*arguments)
        await sys.modules["asyncio"].sleep(WAIT)
        raise HotplugError(_ENDING)

    return awaited if is_async else plain


def _must_pass() -> bool:
    """Whether the call was made by a callback, or by a call that is already under way."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    nested = sum(call_sites.holds_tokens(frame.f_code) for frame in frames) > 1
    in_callback = any(map(callbacks.runs_callback, frames))
    return nested or in_callback or threads.is_ours()
