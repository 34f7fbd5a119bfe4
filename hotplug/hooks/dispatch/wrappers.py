"""Drives wrapper generators exactly as pluggy does. Generated code calls into here."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator
from typing import Any

import pluggy

from hotplug.hooks.dispatch import failures
from hotplug.hooks.model.impls import Impl

Wrapper = Generator[None, Any, Any]


def misbehaved(wrapper: Any, how: str) -> RuntimeError:
    code = wrapper.gi_code
    where = f"{code.co_name!r} {code.co_filename}:{code.co_firstlineno}"
    return RuntimeError(f"wrap_controller at {where} {how}")


def old_style(impl: Impl, wrapper: Wrapper) -> Wrapper:
    """Make a `hookwrapper=True` generator behave as a `wrapper=True` one."""
    try:
        next(wrapper)
    except StopIteration:
        raise misbehaved(wrapper, "did not yield") from None
    outcome: pluggy.Result[Any] = pluggy.Result.from_call(lambda: None)
    try:
        outcome.force_result((yield))
    except BaseException as error:
        outcome.force_exception(error)
    try:
        wrapper.send(outcome)
    except StopIteration:
        return outcome.get_result()
    except BaseException as error:
        text = (
            f"{impl.provider.label}: the hookwrapper of {impl.hook} raised {error!r} after `yield`"
        )
        warnings.warn(pluggy.PluggyTeardownRaisedWarning(text), stacklevel=5)
        raise
    finally:
        wrapper.close()
    raise misbehaved(wrapper, "has second yield")


def unwind(
    started: list[tuple[Wrapper, Impl]], result: Any, error: BaseException | None, isolate: bool
) -> Any:
    """Hand the outcome to each started wrapper, innermost first, and return or raise the last."""
    blame: Callable[[Impl, BaseException], None] = failures.skip if isolate else failures.annotate
    try:
        for wrapper, impl in reversed(started):
            try:
                if error is None:
                    wrapper.send(result)
                else:
                    wrapper.throw(error)
                wrapper.close()
            except StopIteration as stop:
                result, error = stop.value, None
            except BaseException as raised:
                # A generator turns a StopIteration that passes through it into a RuntimeError.
                converted = isinstance(error, StopIteration) and raised.__cause__ is error
                if raised is error or (converted and isinstance(raised, RuntimeError)):
                    continue
                own_fault = isinstance(raised, Exception | SystemExit)
                if own_fault:
                    blame(impl, raised)
                # Isolation never lets a wrapper's fault hide an outcome, a cancellation included.
                if not (own_fault and isolate):
                    error = raised
            else:
                fault = misbehaved(wrapper, "has second yield")
                blame(impl, fault)
                if not isolate:
                    raise fault
        if error is not None:
            raise error
        return result
    finally:
        error = None  # this frame is in the error's traceback
