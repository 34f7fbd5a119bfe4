"""What the middleware adds to a request, and a mounted route that reloads under load."""

import asyncio
import http.client
import json
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uvicorn
from fastapi import FastAPI

import hotplug

from harness import duration, report

MOUNTED = """\
import fastapi, hotplug
api = fastapi.FastAPI()
hotplug.mount("/stats", api)

@api.get("/number")
async def number():
    return {number}
"""
PROGRAM = """\
import fastapi, hotplug
api = hotplug.asgi.Middleware(fastapi.FastAPI())
"""
REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


def minimal() -> FastAPI:
    api = FastAPI()

    @api.get("/")
    async def index():
        return {"ok": True}

    return api


def direct_caller(app):
    """Call an application with no server at all, which is the hardest case for the middleware."""
    scope = {"type": "http", "method": "GET", "path": "/", "root_path": ""}
    scope |= {"query_string": b"", "headers": []}

    async def discard(message=None) -> None:
        pass

    return lambda: app(dict(scope), discard, discard)


async def server_caller(app, parser: str):
    """Ask uvicorn over loopback. The client shares its thread, and is a few lines of asyncio."""

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(app, http=parser, log_level="error", lifespan="off")
    config.load()
    state, loop = uvicorn.server.ServerState(), asyncio.get_running_loop()
    await loop.create_server(lambda: config.http_protocol_class(config, state, {}), sock=listener)
    reader, writer = await asyncio.open_connection(*listener.getsockname())

    def call():
        writer.write(REQUEST)
        return reader.readuntil(b"true}")

    return call


async def added(bare, wrapped, rounds: int = 400, calls: int = 20) -> tuple[float, float]:
    """Return the median CPU time of a bare request, and of what neighbouring rounds differ by."""

    async def timed(call) -> float:
        began = time.thread_time()
        for _ in range(calls):
            await call()
        return (time.thread_time() - began) / calls

    pairs = [(await timed(bare), await timed(wrapped)) for _ in range(rounds)]
    return statistics.median(a for a, _ in pairs), statistics.median(b - a for a, b in pairs)


async def overhead() -> None:
    both = (api := minimal(), hotplug.asgi.Middleware(api))
    for how, callers in (
        ("uvicorn with h11", [await server_caller(app, "h11") for app in both]),
        ("uvicorn with httptools", [await server_caller(app, "httptools") for app in both]),
        ("no server", [direct_caller(app) for app in both]),
    ):
        bare, extra = await added(*callers)
        what, share = f"middleware on a minimal FastAPI request, {how}", extra / bare
        ours, theirs = f"{duration(extra)} more", f"bare {duration(bare)}"
        report(what, ours, theirs, f"{share:.1%}", "under 3%", share < 0.03)


def resident_megabytes(pid: int) -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def wait_for(port: int, number: int) -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        try:
            connection.request("GET", "/stats/number")
            if json.load(connection.getresponse()) == number:
                return
        except ConnectionRefusedError:
            time.sleep(0.1)
        finally:
            connection.close()
    raise TimeoutError(f"save {number} never went live")


def reloads_under_load(folder: str, reloads: int = 1000, warm_up: int = 100) -> None:
    plugin = Path(folder, "plugins", "stats.py")
    plugin.parent.mkdir()
    plugin.write_text(MOUNTED.format(number=0))
    Path(folder, "web.py").write_text(PROGRAM)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "hotplug", "serve", "--no-group", "-m", "uvicorn", "--"]
    command += ["web:api", "--port", str(port), "--log-level", "error"]
    load = ["wrk", "-t1", "-c8", "-d1h", "--timeout=30s", f"http://127.0.0.1:{port}/stats/number"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(port, 0)
            with subprocess.Popen(load, stdout=subprocess.PIPE, text=True) as wrk:
                try:
                    sizes = []
                    for number in range(1, reloads + 1):
                        plugin.write_text(MOUNTED.format(number=number))
                        wait_for(port, number)
                        sizes.append(resident_megabytes(server.pid))
                finally:
                    wrk.send_signal(signal.SIGINT)
                summary = wrk.communicate()[0]
        finally:
            server.terminate()
    requests = int(re.search(r"(\d+) requests in", summary)[1])
    faults = " ".join(re.findall(r"(?:Non-2xx or 3xx responses|Socket errors):(.*)", summary))
    lost = sum(map(int, re.findall(r"\d+", faults)))
    what = f"{reloads:,} reloads of a mounted route under wrk"
    report(what, f"{requests:,} requests", "", f"{lost} lost", "0", not lost)
    before, after = sizes[warm_up - 1], sizes[-1]
    ours, theirs = f"{after:.1f} MB resident", f"{before:.1f} MB after {warm_up}"
    report(what, ours, theirs, f"{after / before - 1:+.1%}", "under 5%", after < 1.05 * before)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stats.py").write_text(MOUNTED.format(number=0))
        with hotplug.start(folder, group=None):
            asyncio.run(overhead())
    with tempfile.TemporaryDirectory() as folder:
        reloads_under_load(folder)


if __name__ == "__main__":
    main()
