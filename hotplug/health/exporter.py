"""The server behind `hotplug metrics --listen`. It has two pages, and only reads the program."""

from __future__ import annotations

import json
import socket
import socketserver
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qs
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import make_wsgi_app

from hotplug.base.errors import HotplugError, UsageError
from hotplug.health import program, prometheus

_CLIENT_TIMEOUT = 10.0
_UNAVAILABLE = "503 Service Unavailable"


class _Handler(WSGIRequestHandler):
    """Answers one request, logs nothing, and hangs up on a client that says nothing."""

    timeout = _CLIENT_TIMEOUT

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Exporter(socketserver.ThreadingMixIn, WSGIServer):
    """Listens on one address. `gather` looks anew on each request, so a program may restart."""

    daemon_threads = True

    def __init__(self, address: str, gather: program.Gather, max_errors: float) -> None:
        self._gather, self._max_errors = gather, max_errors
        try:
            found = socket.getaddrinfo(*_host_and_port(address), type=socket.SOCK_STREAM)
            # A name such as localhost may have both kinds of address, and clients expect IPv4.
            self.address_family, *_, bound = min(found, key=lambda each: each[0] != socket.AF_INET)
            super().__init__(bound[:2], _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", None) or error
            raise HotplugError(
                f"cannot listen on {address} ({why}); give another address"
            ) from None
        self.set_app(self._route)

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def server_bind(self) -> None:
        """Bind as `WSGIServer` does, but without its look-up of a name, which can take seconds."""
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Print nothing for a client that is silent or hangs up. The pages' errors are printed."""

    def _route(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        page = {"/metrics": self._metrics, "/health": self._health}.get(environ["PATH_INFO"])
        if page is None:
            return _reply(start, "404 Not Found", "the pages are /metrics and /health")
        if environ["REQUEST_METHOD"] != "GET":
            return _reply(start, "405 Method Not Allowed", "use GET", Allow="GET")
        return page(environ, start)

    def _metrics(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        try:
            registry = prometheus.scrape(self._gather, self._max_errors)
        except HotplugError as error:
            return _reply(start, _UNAVAILABLE, str(error))
        page: Iterable[bytes] = make_wsgi_app(registry)(environ, start)
        return page

    def _health(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        ready = "ready" in parse_qs(environ["QUERY_STRING"], keep_blank_values=True)
        try:
            health = program.check_all(self._gather, self._max_errors, ready)
        except HotplugError as error:
            health = program.not_running(str(error))
        status, text = "200 OK" if health.ok else _UNAVAILABLE, json.dumps(health.as_json())
        return _reply(start, status, text, "application/json")


def _reply(
    start: StartResponse,
    status: str,
    text: str,
    kind: str = "text/plain; charset=utf-8",
    **headers: str,
) -> list[bytes]:
    start(status, [("Content-Type", kind), *headers.items()])
    return [f"{text}\n".encode(errors="backslashreplace")]


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    host = host.removeprefix("[").removesuffix("]")
    if not (host and "/" not in host and port.isdecimal() and int(port) < 65536):
        raise UsageError(
            f"--listen needs HOST:PORT, not {address!r}; "
            "127.0.0.1:9464 is for this machine only, and 0.0.0.0:9464 for every network"
        )
    return host, int(port)
