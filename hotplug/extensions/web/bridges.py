"""Serves a mount whose interface is not the program's. Only such a request imports this.

a2wsgi's adapters own threads, so all mounts and generations of a process share one of each.
"""

from __future__ import annotations

import functools
import os
from typing import Any

import a2wsgi

from hotplug.extensions.web.mounts import Application

_APP = "hotplug.mounted"


async def wsgi_under_asgi(app: Application, scope: dict[str, Any], receive: Any, send: Any) -> None:
    await _threads(os.getpid())(scope | {_APP: app}, receive, send)


def asgi_under_wsgi(app: Application, environ: dict[str, Any], start_response: Any) -> Any:
    return _event_loop(os.getpid())(environ | {_APP: app}, start_response)


@functools.cache
def _threads(pid: int) -> Any:
    def dispatch(environ: Any, start_response: Any) -> Any:
        return environ["asgi.scope"].pop(_APP)(environ, start_response)

    return a2wsgi.WSGIMiddleware(dispatch)


@functools.cache
def _event_loop(pid: int) -> Any:
    async def dispatch(scope: Any, receive: Any, send: Any) -> None:
        await scope["wsgi_environ"].pop(_APP)(scope, receive, send)

    return a2wsgi.ASGIMiddleware(dispatch)
