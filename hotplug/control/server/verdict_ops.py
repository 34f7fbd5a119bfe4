"""The operations by which the processes of a program share verdicts. See `rollout/sharing.py`."""

from __future__ import annotations

from hotplug.base.errors import UsageError
from hotplug.control.server.request import Request
from hotplug.host.engine import Engine
from hotplug.rollout.service import Rollout
from hotplug.rollout.sharing import Sharing


def verdict(engine: Engine, request: Request) -> None:
    sharing = _sharing(engine)
    try:
        sharing.hear(request.args)
    except (LookupError, TypeError, ValueError):
        raise UsageError("the request is not a verdict") from None


def opinion(engine: Engine, request: Request) -> object:
    return _sharing(engine).opinion(request.get("digests", dict))


def _sharing(engine: Engine) -> Sharing:
    if not engine.settings.has_trials:
        raise UsageError("this process has no trials; start it with --canary or --shadow")
    return engine.service(Rollout).sharing
