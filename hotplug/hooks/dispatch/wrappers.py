"""The rare paths of driving wrapper generators exactly as pluggy does.

Generated code starts and resumes each wrapper itself, and calls these functions for the rest.
"""

from __future__ import annotations

import warnings
from collections.abc import Generator
from typing import Any

import pluggy

from hotplug.base import exceptions, reports
from hotplug.hooks.dispatch import failures, recursion
from hotplug.hooks.model.provider import Impl

WrapperGenerator = Generator[None, Any, Any]


def misbehaved(wrapper: Any, how: str) -> RuntimeError:
    code = wrapper.gi_code
    where = f"{code.co_name!r} {code.co_filename}:{code.co_firstlineno}"
    return RuntimeError(f"wrap_controller at {where} {how}")


def old_style(impl: Impl, wrapper: WrapperGenerator) -> WrapperGenerator:
    """Make a `hookwrapper=True` generator behave as a `wrapper=True` one."""
    try:
        next(wrapper)
    except StopIteration:
        raise misbehaved(wrapper, "did not yield") from None
    outcome: pluggy.Result[Any] = pluggy.Result.from_call(lambda: None)
    try:
        outcome.force_result((yield))
    except BaseException as error:
        if _has_overflowed_in(wrapper, error):
            wrapper.close()  # The code after its `yield` would begin the same recursion again.
            raise
        outcome.force_exception(error)
    try:
        wrapper.send(outcome)
    except StopIteration:
        return outcome.get_result()
    except BaseException as error:
        who = f"{impl.provider.label}: the hookwrapper of {impl.hook}"
        text = f"{who} raised {reports.summary(error)} after `yield`"
        warnings.warn(pluggy.PluggyTeardownRaisedWarning(text), stacklevel=4)
        raise
    finally:
        wrapper.close()
    raise misbehaved(wrapper, "has second yield")


def _has_overflowed_in(wrapper: Any, error: BaseException) -> bool:
    """Whether `error` comes from a recursion that ran through this wrapper's own code."""
    codes = (frame.f_code for frame, _ in exceptions.frames_of(error))
    return recursion.is_overflow(error) and any(code is wrapper.gi_code for code in codes)


def error_after(
    impl: Impl, raised: BaseException, given: BaseException | None, isolate: bool
) -> BaseException | None:
    """Deal with a wrapper that raised after its `yield`, and return the error that now stands.

    `given` is the error that was thrown into the wrapper, or `None` if it was sent a result.
    An error that this function raises, as `skip` may, stands too.
    """
    # A generator turns a StopIteration that passes through it into a RuntimeError.
    is_converted = (
        exceptions.is_a(given, StopIteration)
        and exceptions.is_a(raised, RuntimeError)
        and exceptions.cause_of(raised) is given
    )
    if raised is given or is_converted:
        return given
    if not exceptions.is_a(raised, Exception, SystemExit):
        return raised
    if not isolate:
        failures.annotate(impl, raised)
        return raised
    failures.skip(impl, raised)
    return given  # A skipped wrapper never hides the outcome, even if that is a cancellation.


def yielded_again(impl: Impl, wrapper: WrapperGenerator, isolate: bool) -> None:
    """Deal with a second `yield`. As in pluggy, the error passes the outer wrappers by."""
    fault = misbehaved(wrapper, "has second yield")
    if isolate:
        failures.skip(impl, fault)
    else:
        failures.annotate(impl, fault)
        raise fault
