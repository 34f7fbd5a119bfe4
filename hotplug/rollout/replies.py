"""Counts a mounted application's replies with the status 500 as errors.

Flask and Django catch a view's error and reply so, and no exception reaches a meter.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hotplug.rollout.meters import SideMeter

Application = Callable[..., Any]


def _wsgi(app: Application, meter: SideMeter) -> Application:
    def watched(environ: object, start_response: Callable[..., object]) -> object:
        has_failed = has_returned = False

        def start(status: str, *arguments: object, **named: object) -> object:
            nonlocal has_failed
            has_failed = status.startswith("500")
            if has_failed and has_returned:  # A generator gives its status with its first chunk.
                meter.count_error()
            return start_response(status, *arguments, **named)

        body = app(environ, start)
        has_returned = True
        if has_failed:
            meter.count_error()
        return body

    return watched


def _asgi(app: Application, meter: SideMeter) -> Application:
    async def watched(scope: object, receive: object, send: Callable[..., Any]) -> None:
        has_failed = False

        async def note(message: dict[str, Any]) -> None:
            nonlocal has_failed
            has_failed |= message.get("status") == 500
            await send(message)

        await app(scope, receive, note)
        if has_failed:  # Starlette raises after such a reply, and the meter then counts that.
            meter.count_error()

    return watched


WATCHERS = {"wsgi": _wsgi, "asgi": _asgi}
