"""FastAPI, Flask and Django under uvicorn and gunicorn, on loopback."""

import contextlib

import httpx
import pytest
from websockets.sync.client import connect

from support.common import free_port, hammering, needs, saying, wait_until, write
from support.operating import hosts

HOOKS = """
import os, time, hotplug

@hotplug.hookpoint(firstresult=True)
def greet(name="world"): ...

def lines():
    yield f"{greet()}\\n"
    while not os.path.exists("go"):
        time.sleep(0.01)
    yield f"{greet()}\\n"
"""
FASTAPI = """
import contextlib, fastapi, hotplug
from hooks import greet, lines

@contextlib.asynccontextmanager
async def lifespan(app):
    print("up with", greet())
    yield {"pool": "shared"}
    print("down with", greet())

api = fastapi.FastAPI(lifespan=lifespan)
api.get("/")(lambda: fastapi.Response(greet()))
api.get("/stream")(lambda: fastapi.responses.StreamingResponse(lines()))

@api.websocket("/socket")
async def socket(connection: fastapi.WebSocket):
    await connection.accept()
    async for _ in connection.iter_text():
        await connection.send_text(greet())

app = hotplug.asgi.Middleware(api)
"""
FLASK = """
import flask, hotplug
from hooks import greet, lines

app = flask.Flask(__name__)
app.add_url_rule("/", "index", greet)
app.add_url_rule("/stream", "stream", lambda: flask.stream_with_context(lines()))
app.wsgi_app = hotplug.wsgi.Middleware(app.wsgi_app)
"""
DJANGO = """
import asyncio, hotplug
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from hooks import greet, lines

async def awaited(items):
    while item := await asyncio.to_thread(next, items, None):
        yield item

def stream(request):
    return StreamingHttpResponse(awaited(lines()) if hasattr(request, "scope") else lines())

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"], SECRET_KEY="test")
urlpatterns = [path("", lambda request: HttpResponse(greet())), path("stream", stream)]
app = hotplug.{0}.Middleware(get_{0}_application())
"""
MOUNTS = """
import fastapi, flask, hotplug
fast, slow = fastapi.FastAPI(), flask.Flask(__name__)
hotplug.mount("/fast", fast)
hotplug.mount("/flask", slow)

@fast.post("/echo")
async def echo(request: fastapi.Request, body: dict):
    return [body, request.url_for("echo").path, TEXT]

@fast.get("/state")
async def state(request: fastapi.Request):
    return request.state.pool

@fast.websocket("/socket")
async def socket(connection: fastapi.WebSocket):
    await connection.accept()
    async for _ in connection.iter_text():
        await connection.send_text(TEXT)

@slow.post("/echo")
def repeat():
    return [flask.request.json, flask.url_for("repeat"), TEXT]
"""
UVICORN = "uvicorn web:app --port {port} --no-access-log"
GUNICORN = "gunicorn web:app --bind 127.0.0.1:{port} --no-control-socket"
slow = pytest.mark.slow


@pytest.fixture
def serve(launch, tmp_path):
    def start(program, line):
        write(tmp_path / "hooks.py", HOOKS)
        write(tmp_path / "web.py", program)
        save("one")
        port = free_port()
        module, *arguments = line.format(port=port).split()
        server = launch("serve", "-m", module, "--", *arguments)
        client.base_url = f"http://127.0.0.1:{port}"

        def is_up():
            assert "load failed" not in server.stderr, server.stderr
            with contextlib.suppress(httpx.TransportError):
                return client.get("/").text == "one"

        wait_until(is_up, 40, server.explain)
        return server, client, save

    def save(text):
        write(tmp_path / "plugins/hello.py", saying(text, f"TEXT = {text!r}\n{MOUNTS}"))

    with httpx.Client(trust_env=False, timeout=30, headers={"Connection": "close"}) as client:
        yield start


@pytest.mark.parametrize(
    ("program", "line"),
    [
        pytest.param(FASTAPI, UVICORN, id="fastapi"),
        pytest.param(FLASK, GUNICORN + " --threads 4", id="flask"),
        pytest.param(FLASK, GUNICORN + " -k gevent", id="flask-gevent", marks=slow),
        pytest.param(DJANGO.format("wsgi"), GUNICORN + " --threads 4", id="django", marks=slow),
        pytest.param(DJANGO.format("asgi"), UVICORN, id="django-asgi", marks=slow),
    ],
)
def test_streams_keep_their_commit_and_mounts_reload(serve, tmp_path, program, line):
    if "gevent" in line:
        needs("gevent")
    server, client, save = serve(program, line)

    def echoes():
        return [client.post(f"/{each}/echo", json={"a": 1}).json() for each in ("fast", "flask")]

    with client.stream("GET", "/stream") as reply:
        lines = reply.iter_lines()
        assert next(lines) == "one"
        save("two")
        wait_until(lambda: client.get("/").text == "two", explain=server.explain)
        (tmp_path / "go").touch()
        assert list(lines) == ["one"]
    assert echoes() == [[{"a": 1}, "/fast/echo", "two"], [{"a": 1}, "/flask/echo", "two"]]
    with hammering(lambda: [each[0] for each in echoes()], threads=2) as seen:
        for text in map(str, range(8)):
            save(text)
            wait_until(lambda text=text: client.get("/").text == text)
    assert seen == {"[{'a': 1}, {'a': 1}]"}
    wait_until(lambda: hosts()[-1]["plugins"][0]["lingering"] == 0, explain=hosts)
    (tmp_path / "plugins/hello.py").unlink()
    wait_until(lambda: client.post("/flask/echo", json={}).status_code == 404)
    assert "Traceback" not in server.stderr and "internal error" not in server.stderr


def test_lifespan_and_websockets_are_not_pinned(serve):
    server, client, save = serve(FASTAPI, UVICORN)
    assert client.get("/fast/state").json() == "shared"

    def socket(path):
        return connect(str(client.base_url.copy_with(scheme="ws", path=path)), proxy=None)

    def ask(connection):
        connection.send("?")
        return connection.recv(30)

    with socket("/socket") as own, socket("/fast/socket") as mounted:
        assert ask(own) == ask(mounted) == "one"
        save("two")
        wait_until(lambda: ask(own) == "two")
        with socket("/fast/socket") as later:
            assert (ask(mounted), ask(later)) == ("one", "two")
    server.end()
    assert server.out == ["up with one", "down with two"]
