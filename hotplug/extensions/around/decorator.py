"""`around`: a plugin's wrapper for a function that is not a hook point."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from hotplug.base.errors import UsageError
from hotplug.base.origin import origin_of
from hotplug.extensions.around import wrappers
from hotplug.extensions.around.extension import AroundExtension
from hotplug.hooks import registry
from hotplug.hooks.model.provider import GenerationState, Provider
from hotplug.hooks.model.spec import Errors

F = TypeVar("F", bound=Callable[..., Any])


def around(target: str, *, errors: Errors = "raise") -> Callable[[F], F]:
    """Wrap any Python function or method of the program, for as long as this plugin is live.

        @hotplug.around("shop.pricing:total")
        def discount(call, *args, **kwargs):
            return call(*args, **kwargs) * 0.9

    target: "module:function" or "module:Class.method". The module need not be imported yet.
    errors: with "isolate", a wrapper that raises is skipped: the original runs exactly once, and
        its outcome stands.
    """
    _check(target, errors)
    owner = _loading_plugin(sys._getframe(1))

    def mark(function: F) -> F:
        if not callable(function):
            raise UsageError(f"@around({target!r}) goes directly on a function, not {function!r}")
        registry.extensions_in_use.add(AroundExtension)
        if owner:
            wrappers.add(wrappers.Wrapper(owner, target, function, errors))
        else:
            wrappers.mark(function, target, errors)
        return function

    return mark


def _check(target: object, errors: object) -> None:
    if not isinstance(target, str):
        raise UsageError(
            f'around takes the name of a function, as in @around("shop.pricing:total"), '
            f"not {target!r}"
        )
    module, _, name = target.partition(":")
    if ".<locals>." in name:
        raise UsageError(
            f"the target {target!r} is made anew by each call; name a global or an attribute that "
            f"holds one, or wrap {target.partition('.<locals>.')[0]!r} and change what it returns"
        )
    if not all(module.split(".")) or not all(map(str.isidentifier, name.split("."))):
        guess = ":".join(target.rsplit(".", 1)) if ":" not in target and "." in target else None
        advice = f"; did you mean {guess!r}?" if guess else ""
        raise UsageError(
            f"the target {target!r} is not 'module:function' or 'module:Class.method'{advice}"
        )
    if errors not in ("isolate", "raise"):
        raise UsageError(f"around({target!r}): errors must be 'isolate' or 'raise', not {errors!r}")


def _loading_plugin(caller: FrameType) -> Provider | None:
    """Return the folder plugin whose top-level code is running, directly or through functions."""
    frame: FrameType | None = caller
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    running = origin_of(frame.f_globals) if frame else None
    provider = running or origin_of(caller.f_globals)
    if not isinstance(provider, Provider):
        return None
    has_loaded = provider.has_been_live or provider.state is GenerationState.CANDIDATE
    if has_loaded and (provider.is_plugin or not running):
        raise UsageError(
            "around works only while a plugin loads, so that the wrapper goes live with it; "
            "use it in the plugin's top-level code"
        )
    return provider if running and provider.is_plugin else None
