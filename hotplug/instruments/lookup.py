"""From an instrument's name and options to an instance of it."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Mapping
from typing import Any

from hotplug.base.errors import HotplugError, UsageError, did_you_mean
from hotplug.host.engine import Engine
from hotplug.instruments.hook_points import BuiltinHookPoints
from hotplug.instruments.interface import Instrument, explain

BUILT_IN = {
    "profile": "sampler.sampler:Sampler",
    "torch": "torch.operators:Operators",
    "trace": "trace.tracer:Tracer",
    "top": "top:Top",
    "stacks": "stacks:Stacks",
    "memory": "memory:Memory",
}
"""Each name, and its module and class in `builtin`. A module is imported on first use."""
_TASK_SAMPLER = "awaits.sampler:TaskSampler"
"""The class that stands for `profile` in the mode "tasks"."""


def find(engine: Engine, name: str, options: Mapping[str, Any]) -> type[Instrument]:
    """Return a built-in instrument, or else the one that a plugin offers under this name."""
    if name in BUILT_IN:
        is_for_tasks = name == "profile" and options.get("mode") == "tasks"
        module, _, attribute = (_TASK_SAMPLER if is_for_tasks else BUILT_IN[name]).partition(":")
        found = [getattr(importlib.import_module(f"{__package__}.builtin.{module}"), attribute)]
    else:
        found = _offered(engine, name)
    if len(found) > 1:
        places = " and ".join(getattr(each, "__module__", "?") for each in found)
        raise HotplugError(f"{places} both offer an instrument named {name!r}; rename one")
    if not (isinstance(found[0], type) and issubclass(found[0], Instrument)):
        raise HotplugError(
            f"the instrument {name!r} is a {type(found[0]).__name__}; hotplug_instruments must "
            "give a subclass of hotplug.Instrument, not an instance or a function"
        )
    return found[0]


def _offered(engine: Engine, name: str) -> list[Any]:
    answers = engine.service(BuiltinHookPoints).instruments()
    offers = [answer for answer in answers if isinstance(answer, Mapping)]
    if found := [offer[name] for offer in offers if name in offer]:
        return found
    known = sorted({*BUILT_IN, *(str(key) for offer in offers for key in offer)})
    advice = did_you_mean(name, known) or f"; there are {', '.join(known)}"
    if len(offers) < len(answers):
        advice += " (a plugin's hotplug_instruments returns no dict of names and classes)"
    raise UsageError(f"no instrument is named {name!r}{advice}")


def make(kind: type[Instrument], name: str, options: dict[str, Any]) -> Instrument:
    parameters = inspect.signature(kind).parameters
    if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        known = [*parameters, "duration", "count"]
        for option in options.keys() - parameters.keys():
            advice = did_you_mean(option, known) or f"; it has {', '.join(known)}"
            raise UsageError(f"the instrument {name!r} has no option {option!r}{advice}")
    try:
        inspect.signature(kind).bind(**options)
    except TypeError as error:
        raise UsageError(f"the instrument {name!r} is {error}") from None
    try:
        return kind(**options)
    except (Exception, SystemExit) as error:
        failure = explain(name, error)
    raise failure
