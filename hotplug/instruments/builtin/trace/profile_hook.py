"""The profile function that a thread has on Python 3.11 while it runs a traced call."""

from __future__ import annotations

import dis
import sys
from collections import Counter
from types import CodeType, FrameType
from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.instruments.builtin.trace.calls import CallTracker
from hotplug.instruments.builtin.trace.frame_state import FrameState
from hotplug.instruments.builtin.trace.records import CallRecord

_RETURN, _YIELD = dis.opmap["RETURN_VALUE"], dis.opmap["YIELD_VALUE"]
_START = bytes([dis.opmap["RESUME"], 0])


class CallClaim:
    """Tells the hook that a layer will finish a call, as only the layer sees its exception."""

    __slots__ = ("call", "code")

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.call: CallRecord | None = None


class ProfileHook:
    """One thread's profile function.

    A step is one stretch of a traced call, up to its return or next `yield`. Greenlets share the
    hook, so steps may end in any order.
    """

    def __init__(self, calls: CallTracker) -> None:
        self._calls = calls
        self._profile, self._trace = sys.getprofile(), sys.gettrace()
        self._steps = 0
        self._claim: CallClaim | None = None
        self.nested: Counter[object] = Counter()
        """How many steps of each layer are under way."""

    @classmethod
    def of_thread(cls, calls: CallTracker) -> ProfileHook | None:
        profile = sys.getprofile()
        hook = getattr(profile, "__self__", None)
        if isinstance(hook, cls) and hook._calls is calls:
            return hook
        if profile is not None and not callable(profile):
            # cProfile's function is in C, and could not be put back.
            name = type(profile).__module__
            calls.fail(HotplugError(f"{name} is profiling the thread; stop it, then trace"))
        return None if calls.is_over else cls(calls)

    def enter(self, claim: CallClaim) -> None:
        self._claim, self._steps = claim, self._steps + 1
        if self._steps == 1:
            if self._calls.options.lines:
                sys.settrace(self._on_frame)
            sys.setprofile(self._on_event)

    def leave(self) -> None:
        self._claim, self._steps = None, self._steps - 1
        if not self._steps:
            self._withdraw()

    def _withdraw(self) -> None:
        """Put back the thread's earlier hooks, unless the program has set its own meanwhile."""
        if sys.getprofile() in (self._on_event, None):
            sys.setprofile(self._profile)
        if self._calls.options.lines and sys.gettrace() in (self._on_frame, None):
            sys.settrace(self._trace)

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        calls = self._calls
        try:
            if calls.is_over:
                self._withdraw()  # The call may go on for ever, and must not stay slow.
            elif event == "call" and _instruction(frame) == _START:
                if self._start(frame) and calls.options.args:
                    # Python writes the `f_locals` that were read back to the frame, which would
                    # undo other threads' changes to its closure. So read them again, last of all.
                    frame.f_locals  # noqa: B018
            elif (running := calls.running.get(id(frame))) and running.code is frame.f_code:
                if event == "c_call":
                    calls.enter_c(frame, running, arg)
                elif event == "call":
                    calls.resume(running)
                elif event == "return":
                    self._return(frame, running, arg)
                else:
                    calls.leave_c(running, event == "c_exception")
        except Exception as error:
            calls.fail(error)

    def _start(self, frame: FrameType) -> bool:
        """Note that a function has begun, and return whether it is the root of a traced call."""
        running, claim = self._calls.start(frame), self._claim
        if running is None:
            return False
        if running.is_root and claim and claim.call is None and claim.code is frame.f_code:
            claim.call, running.is_claimed = running.call, True
        if running.lines is not None:
            frame.f_trace = self._on_line
        running.start_clock()
        return running.is_root

    def _return(self, frame: FrameType, running: FrameState, value: object) -> None:
        opcode = _instruction(frame)[0]
        if opcode == _YIELD:
            self._calls.pause(frame, running)
            return
        self._calls.end(frame, running, failed=opcode != _RETURN)
        if running.is_root and not running.is_claimed:
            outcome = "returned" if opcode == _RETURN else "raised"
            self._calls.finish(running.call, outcome, value)

    def _on_frame(self, frame: FrameType, event: str, arg: object) -> None:
        """Do nothing. Python calls a frame's `f_trace` only if the thread has a trace function."""

    def _on_line(self, frame: FrameType, event: str, arg: object) -> Any:
        try:
            if self._calls.is_over:
                self._withdraw()
            elif event == "line" and (running := self._calls.running.get(id(frame))):
                self._calls.line(running, frame.f_lineno)
        except Exception as error:
            self._calls.fail(error)


def _instruction(frame: FrameType) -> bytes:
    return frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
