"""The "tune" operation, in steps, so that a command can share the work among workers.

"capture" copies inputs in every process at once, streams their workloads, and holds the copies
for as long as its client stays. "race" then goes to one process at a time, because two races
would spoil each other's times. "refresh" makes every process route to the winners.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable

from hotplug.base.errors import HotplugError, UsageError
from hotplug.control.server.request import Request
from hotplug.host.engine import Engine, Service
from hotplug.tuning import forms
from hotplug.tuning.router import Router
from hotplug.tuning.tuner import Tuner, TuningOptions
from hotplug.tuning.winners import cache, entries

_REPORT_EVERY = 0.2


class _CapturedInputs(Service):
    """Keeps a tuner, with its inputs, from the "capture" step until the "race" step."""

    def __init__(self, engine: Engine) -> None:
        self.tuner: Tuner | None = None

    def stop(self) -> None:
        self.tuner = None

    after_fork = stop


def handle(engine: Engine, request: Request) -> object:
    step = request.get("step", str)
    if step not in _STEPS:
        raise UsageError(f"unknown step of tune; there are {', '.join(_STEPS)}")
    return _STEPS[step](engine, request)


def _capture(engine: Engine, request: Request) -> None:
    options = TuningOptions.checked(request.get("options", dict, {}))
    tuner = Tuner(engine, request.get("hook", str), options)
    deadline = time.monotonic() + request.get("seconds", float)
    inputs, captured = tuner.inputs, engine.service(_CapturedInputs)
    with tuner.alone():
        with tuner.capturing():
            while (left := deadline - time.monotonic()) > 0:
                if request.ending.wait(min(left, _REPORT_EVERY)):
                    return
                request.send({"calls": inputs.calls})
        captured.tuner = tuner
        try:
            found = {"workloads": list(inputs.samples), "problems": inputs.problems}
            request.send({"calls": inputs.calls, **found})
            request.ending.wait()
        finally:
            captured.tuner = None


def _race(engine: Engine, request: Request) -> object:
    service = engine.service(_CapturedInputs)
    tuner, service.tuner = service.tuner, None
    if tuner is None:
        raise HotplugError("this process holds no captured inputs; run `hotplug tune` again")
    wanted = set(forms.stored(request.get("workloads", list)))

    def progress(workload: Hashable) -> None:
        request.send({"raced": workload})

    tuner.race(
        [w for w in list(tuner.inputs.samples) if w in wanted], progress, request.ending.is_set
    )
    return tuner.result.as_json() | {"unsaved": [entry.as_json() for entry in tuner.unsaved]}


def _refresh(engine: Engine, request: Request) -> None:
    try:
        unsaved = [entries.from_json(item) for item in request.get("unsaved", list, [])]
    except entries.Unusable as why:
        raise UsageError(f"the request cannot be used: {why}") from None
    engine.service(Router).store.adopt(unsaved)


def _forget(engine: Engine, request: Request) -> None:
    """Drop the winners after a cache has been cleared, if this program uses that cache."""
    is_tunable = any(spec.workload for spec in engine.registry.current.specs.values())
    if is_tunable and request.get("file", str) == _file(engine, request):
        engine.service(Router).store.forget()


def _file(engine: Engine, request: Request) -> str:
    return cache.path_for(engine.settings)


_STEPS: dict[str, Callable[[Engine, Request], object]] = {
    "capture": _capture,
    "race": _race,
    "refresh": _refresh,
    "forget": _forget,
    "file": _file,
}
