"""Serves a mount whose interface is not the program's. Only such a request imports this.

a2wsgi's adapters own threads, so all mounts and generations of a process share one of each.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import Any

import a2wsgi

from hotplug.extensions.web.mounts import Application

_APP = "hotplug.mounted"
_LENGTH_REQUIRED = b"This route cannot take a chunked body; send a Content-Length header.\n"


async def wsgi_under_asgi(app: Application, scope: dict[str, Any], receive: Any, send: Any) -> None:
    async def receive_body() -> Any:
        """a2wsgi would pass off what has arrived of a broken upload as the whole body."""
        if (message := await receive())["type"] == "http.disconnect":
            raise ConnectionResetError("the client left before it had sent the whole body")
        return message

    await _threads(os.getpid())(scope | {_APP: app}, receive_body, send)


def asgi_under_wsgi(
    app: Application, environ: dict[str, Any], start_response: Any
) -> Iterator[bytes]:
    if environ.get("HTTP_TRANSFER_ENCODING") and not environ.get("CONTENT_LENGTH"):
        start_response("411 Length Required", [("Content-Type", "text/plain")])
        yield _LENGTH_REQUIRED  # a2wsgi would give the application an empty body.
        return
    errors: list[Exception] = []

    async def keep_error(scope: Any, receive: Any, send: Any) -> None:
        """a2wsgi drops an error that follows a whole reply, as all of FastAPI's do."""
        try:
            await app(scope, receive, send)
        except Exception as error:
            errors.append(error)
            raise

    yield from _event_loop(os.getpid())(environ | {_APP: keep_error}, start_response)
    if errors:
        raise errors.pop()


@functools.cache
def _threads(pid: int) -> Any:
    def dispatch(environ: Any, start_response: Any) -> Any:
        if "CONTENT_LENGTH" not in environ:
            environ["wsgi.input_terminated"] = True  # Without this, Flask reads no chunked body.
        return environ["asgi.scope"].pop(_APP)(environ, start_response)

    return a2wsgi.WSGIMiddleware(dispatch)


@functools.cache
def _event_loop(pid: int) -> Any:
    async def dispatch(scope: Any, receive: Any, send: Any) -> None:
        await scope["wsgi_environ"].pop(_APP)(scope, receive, send)

    return a2wsgi.ASGIMiddleware(dispatch)
