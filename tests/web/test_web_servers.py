"""FastAPI, Flask and Django under uvicorn and gunicorn, on loopback."""

import contextlib
import socket
import sys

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

@fast.post("/size")
async def size(request: fastapi.Request):
    return len(await request.body())

@fast.get("/broken")
def broken():
    raise LookupError("from a mount")

@slow.post("/size")
def length():
    print("reading", flush=True)
    try:
        size = len(flask.request.get_data())
    except Exception:
        size = "no body"
    print("got", size, flush=True)
    return str(size)

@slow.post("/echo")
def repeat():
    return [flask.request.json, flask.url_for("repeat"), TEXT]
"""
DJANGO_WITH_MODELS = """
import hotplug
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path
from hooks import greet

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"], SECRET_KEY="test",
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"])
urlpatterns = [path("", lambda request: HttpResponse(greet()))]
app = hotplug.wsgi.Middleware(get_wsgi_application())
hotplug.start()
"""
FLASK_SOCKET = """
import flask_sock

@flask_sock.Sock(app).route("/socket")
def socket(connection):
    while connection.receive():
        connection.send(greet())
"""
UVICORN = "uvicorn web:app --port {port} --no-access-log"
GUNICORN = "gunicorn web:app --bind 127.0.0.1:{port} --no-control-socket"
slow = pytest.mark.slow


@pytest.fixture
def serve(launch, tmp_path):
    def start(program, line, runner=("-m", "hotplug", "serve")):
        write(tmp_path / "hooks.py", HOOKS)
        write(tmp_path / "web.py", program)
        save("one")
        port = free_port()
        module, *arguments = line.format(port=port).split()
        arguments = ["--", *arguments] if runner else arguments
        server = launch(*runner, "-m", module, *arguments, command=[sys.executable])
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


@pytest.mark.long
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


def websocket(client, path):
    return connect(str(client.base_url.copy_with(scheme="ws", path=path)), proxy=None)


def ask(connection):
    connection.send("?")
    return connection.recv(30)


def test_lifespan_and_websockets_are_not_pinned(serve):
    server, client, save = serve(FASTAPI, UVICORN)
    assert client.get("/fast/state").json() == "shared"
    with websocket(client, "/socket") as own, websocket(client, "/fast/socket") as mounted:
        assert ask(own) == ask(mounted) == "one"
        save("two")
        wait_until(lambda: ask(own) == "two")
        with websocket(client, "/fast/socket") as later:
            assert (ask(mounted), ask(later)) == ("one", "two")
    server.end()
    assert server.out == ["up with one", "down with two"]


@slow
def test_django_refuses_lifespan_and_a_mount_has_websockets(serve):
    server, client, save = serve(DJANGO.format("asgi"), UVICORN)
    assert "'lifespan' protocol appears unsupported" in server.stderr
    with websocket(client, "/fast/socket") as mounted:
        save("two")
        wait_until(lambda: client.get("/").text == "two")
        with websocket(client, "/fast/socket") as later:
            assert (ask(mounted), ask(later)) == ("one", "two")
    assert "Traceback" not in server.stderr


@slow
def test_a_websocket_of_flask_is_not_pinned(serve):
    needs("flask_sock")
    _, client, save = serve(FLASK + FLASK_SOCKET, GUNICORN + " --threads 4")
    with websocket(client, "/socket") as own:
        assert ask(own) == "one"
        save("two")
        wait_until(lambda: client.get("/").text == "two")
        assert ask(own) == "two"


@slow
def test_a_plugin_imports_models_once_django_is_set_up(serve, tmp_path):
    write(tmp_path / "plugins/users.py", "from django.contrib.auth.models import User")
    _, client, save = serve(DJANGO_WITH_MODELS, GUNICORN, runner=())
    save("two")
    wait_until(lambda: client.get("/").text == "two")
    assert [each["state"] for each in hosts()[-1]["plugins"]] == ["live", "live"]


def test_flask_under_asgi_gets_a_chunked_body_whole_or_not_at_all(serve):
    server, client, _ = serve(FASTAPI, UVICORN)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as broken:
        head = b"POST /flask/size HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n"
        broken.sendall(head + b"2\r\nab\r\n")
        server.prints("reading")
    server.prints("got no body")
    assert client.post("/flask/size", content=iter([b"ab", b"cde"])).text == "5"
    assert client.post("/flask/size").text == "0"


@pytest.mark.long
def test_fastapi_under_wsgi_loses_no_body_and_no_error(serve):
    server, client, _ = serve(FLASK, GUNICORN)
    assert client.post("/fast/size", content=b"abcde").text == "5"
    assert client.post("/fast/size", content=iter([b"ab", b"cde"])).status_code == 411
    assert client.get("/fast/broken").status_code == 500
    server.logs("LookupError: from a mount")
    assert hosts()[-1]["plugins"][0]["errors"] == 1
