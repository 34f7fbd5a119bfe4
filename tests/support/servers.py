"""A web app and a Celery app for real servers, and the means to ask all their workers."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

from support.common import wait_until
from support.operating import hosts

WEB = """
import json, os
from hooks import greet
{start}

def body():
    sum(range(200_000))  # so that the other worker takes the next request
    return json.dumps([os.getpid(), greet()]).encode()

def wsgi(environ, respond):
    respond("200 OK", [])
    return [body()]

async def asgi(scope, receive, send):
    await send(dict(type="http.response.start", status=200))
    await send(dict(type="http.response.body", body=body()))
"""
GUNICORN = "gunicorn web:wsgi --workers 2 --bind 127.0.0.1:{port} --no-control-socket"
UVICORN = "uvicorn web:asgi --workers 2 --host 127.0.0.1 --port {port} --lifespan off"
JOB = "import hotplug\n@hotplug.background\ndef job(stop): stop.wait()"
PATCHED = "import gevent.monkey; gevent.monkey.patch_all()\n"
START = "import hotplug; hotplug.start()"
TASKS = """
import celery
from hooks import greet
{start}
folders = dict(data_folder_in="queue", data_folder_out="queue", control_folder="queue/control")
app = celery.Celery("tasks", broker="filesystem://localhost", broker_transport_options=folders)

@app.task
def record(path):
    with open(path, "w") as file:
        file.write(repr(greet()))
"""


def get(port):
    """The pid of the worker that answers, and its greetings."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", "/")
        body = connection.getresponse().read()
        return json.loads(body) if body else (None, None)  # A server may end after the headers.
    except (ConnectionError, http.client.IncompleteRead):
        return None, None
    finally:
        connection.close()


def all_answer(port, greetings, server):
    """Wait until both workers have answered, which they do only once they handle signals."""
    answers = {}

    def ask():
        with ThreadPoolExecutor(4) as pool:
            answers.update(reply for reply in pool.map(get, [port] * 4) if reply[0])
        return len(answers) == 2

    wait_until(ask, 60, server.explain)
    assert list(answers.values()) == [greetings] * 2


def all_have(field, value, count):
    return [p[field] for host in hosts() for p in host["plugins"]] == [value] * count
