"""The middleware's `key=`: a function of the request that must never cost a request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hotplug.base import log, reports
from hotplug.base.errors import UsageError
from hotplug.hooks.dispatch import pinning

KeyFunction = Callable[[Any], object]


class RequestKey:
    """Gives a request's key for its pin. Where the function raises, the request has no key."""

    def __init__(self, function: KeyFunction) -> None:
        if not callable(function):
            raise UsageError(
                f"Middleware: key must be a function of the request, not {function!r}; it gets "
                "the ASGI scope or the WSGI environ"
            )
        self._function = function
        self._logged: set[type] = set()

    def of(self, request: object) -> bytes | None:
        try:
            key = self._function(request)
            return None if key is None else pinning.key_bytes(key)
        except Exception as error:
            if type(error) not in self._logged:
                self._logged.add(type(error))
                headline = "the middleware's key function failed, so such requests have no key"
                log.error(reports.render(headline, reports.from_error(error)))
            return None
