"""Trials of mounted applications that catch their own errors, as Flask and Django do."""

import asyncio
from wsgiref.util import setup_testing_defaults

import pytest

import hotplug.asgi
import hotplug.wsgi

from support.trials import answers, call_until, trial

FLASK = """import flask, hotplug
app = flask.Flask(__name__)
app.logger.disabled = True
app.get("/")(lambda: {})
hotplug.mount("/a", app)
"""
ASGI = """import hotplug
async def app(scope, receive, send):
    await send({{"type": "http.response.start", "status": {}}})
    {}
hotplug.mount("/a", app)
"""


def get_by_wsgi():
    statuses, environ = [], {"PATH_INFO": "/a/"}
    setup_testing_defaults(environ)
    hotplug.wsgi.Middleware(print)(environ, lambda status, *_: statuses.append(status)).close()
    return int(statuses[0][:3])


def get_by_asgi():
    sent = asyncio.Queue()
    asyncio.run(hotplug.asgi.Middleware(print)({"type": "http", "path": "/a/"}, None, sent.put))
    return sent.get_nowait()["status"]


@pytest.mark.parametrize(
    ("get", "good", "bad"),
    [
        pytest.param(get_by_wsgi, FLASK.format("'ok'"), FLASK.format("1 / 0"), id="flask"),
        pytest.param(get_by_asgi, ASGI.format(200, ""), ASGI.format(500, ""), id="asgi"),
    ],
)
def test_replies_with_the_status_500_reject_it(start, get, good, bad):
    pytest.importorskip("flask")
    (host := start({"a.py": good})).write("a.py", bad)
    problem = call_until(host, get, "rejected").problem
    assert problem.message.startswith("4 of 4 calls had the status 500, against 0 of ")
    assert problem.line == 5 and answers(get, 50) == {"200"}


@pytest.mark.parametrize("then", ["", "1 / 0"])
def test_they_count_once_and_on_both_sides(start, then):
    (host := start({"a.py": ASGI.format(500, then)})).write("a.py", ASGI.format(500, then) + "#")
    answers(get_by_asgi, 100)
    counts = trial(host)
    assert counts["errors"] == counts["calls"] > 0
    assert counts["serving_errors"] == counts["serving_calls"] == 100 - counts["calls"]
