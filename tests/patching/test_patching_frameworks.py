"""Patches and restarts of real programs: FastAPI, Flask, Django, gunicorn, numpy and numba."""

import json
import sys
import urllib.error
import urllib.request
from typing import NamedTuple

import pytest

from support.common import free_port, needs, run, wait_until, write
from support.operating import hosts, processes
from support.patching import edit

pytestmark = pytest.mark.slow

PRICES = "RATE = 2\ndef price(count):\n    return count * RATE\n"
FASTAPI = """
import os, fastapi, pydantic
from prices import price
api = fastapi.FastAPI()

class Reply(pydantic.BaseModel):
    pid: int
    text: str

def unit():
    return "old"

@api.get("/one")
async def view(count: int = 1, name: str = fastapi.Depends(unit)) -> Reply:
    return Reply(pid=os.getpid(), text=f"{name} {price(count)}")
"""
FLASK = """
import os, flask
from prices import price

def create_app():
    app = flask.Flask(__name__)

    @app.get("/one")
    def view():
        return {"pid": os.getpid(), "text": f"old {price(1)}"}

    return app
"""
DJANGO = """
import os
from django.conf import settings
from django.http import JsonResponse
from django.urls import path
from django.views import View
from prices import price

class Price(View):
    def get(self, request):
        text = f"old {price(1)}"
        return JsonResponse({"pid": os.getpid(), "text": text, "zone": settings.TIME_ZONE})

urlpatterns = [path("/one"[1:], Price.as_view())]
"""
TRAIN = """
import time
import numpy as np

RATE = 0.0

class Model:
    def __init__(self):
        self.weights = np.zeros(3)

    def step(self, inputs, targets):
        errors = inputs @ self.weights - targets
        self.weights -= RATE * inputs.T @ errors / len(inputs)
        return np.mean(errors**2)

def report(epoch, loss):
    print(epoch, f"loss {loss:.3f}")

inputs = np.random.default_rng(0).normal(size=(64, 3))
model = Model()
for epoch in range(10**6):
    report(epoch, model.step(inputs, inputs @ [1.0, 2.0, 3.0]))
    time.sleep(0.002)
"""
TORCH = """
import time, torch

class Net(torch.nn.Module):
    def forward(self, x):
        return x + 1

x = torch.zeros(())
nets = [Net(), torch.compile(Net(), backend="eager"), torch.jit.trace(Net(), x)]
while True:
    print(*(int(net(x)) for net in nets))
    time.sleep(0.01)
"""


class Server(NamedTuple):
    source: str
    line: str


SERVERS = {
    "fastapi": Server(FASTAPI, "-m uvicorn -- app:api --port {port}"),
    "flask": Server(FLASK, "-m flask -- --app app run --port {port}"),
    "django": Server(DJANGO, "manage.py -- runserver --noreload {port}"),
}


def get(port, path="/one"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=20) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        error.close()
    except OSError:
        pass
    return {}


def answers(server, port, text, path="/one"):
    """Wait for this text, and return the pid that gave it."""

    def ask():
        reply = get(port, path)
        return reply.get("text") == text and reply["pid"]

    return wait_until(ask, 60, server.explain)


def prepare(folder, name):
    needs(name)
    if name == "django":
        django = [sys.executable, "-m", "django"]
        assert run("startproject", "site_", ".", cwd=folder, command=django).returncode == 0
        edit(folder / "site_/settings.py", "site_.urls", "app")
    return write(folder / "app.py", SERVERS[name].source), write(folder / "prices.py", PRICES)


@pytest.mark.parametrize("name", SERVERS)
def test_a_view_is_patched_and_a_changed_route_restarts(tmp_path, launch, name):
    (app, prices), port = prepare(tmp_path, name), free_port()
    server = launch("dev", *SERVERS[name].line.format(port=port).split())
    pid = answers(server, port, "old 2")
    edit(app, "old", "new")
    edit(prices, "RATE = 2", "RATE = 3", "* RATE", "* RATE + 10")
    assert answers(server, port, "new 13") == pid
    assert "restart" not in server.stderr
    edit(app, "/one", "/two")
    assert answers(server, port, "new 13", "/two") != pid
    server.end()
    assert get(port, "/two") == {}


def test_a_django_setting_restarts(tmp_path, launch):
    prepare(tmp_path, "django")
    server = launch("dev", *SERVERS["django"].line.format(port=(port := free_port())).split())
    answers(server, port, "old 2")
    edit(tmp_path / "site_/settings.py", "UTC", "Europe/Oslo")
    wait_until(lambda: get(port).get("zone") == "Europe/Oslo", 60, server.explain)
    server.end()


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("fastapi", "-m uvicorn -- app:api --workers 2 --port {}"),
        ("flask", "-m gunicorn -- app:create_app() -w 2 --no-control-socket -b 127.0.0.1:{}"),
    ],
)
def test_all_workers_of_a_server_are_patched_and_restarted(tmp_path, launch, name, line):
    (app, prices), port = prepare(tmp_path, name), free_port()
    server = launch("dev", *line.format(port).split())
    answers(server, port, "old 2")
    before = processes(3, server.explain)
    edit(prices, "* RATE", "* RATE + 10")
    wait_until(lambda: any(host["patches"] for host in hosts()))
    assert run("reload", cwd=tmp_path).returncode == 0
    assert {get(port)["text"] for _ in range(20)} == {"old 12"}
    edit(app, "/one", "/two")
    assert answers(server, port, "old 12", "/two") not in before
    assert server.stderr.count("restarting") == 1
    server.end()


def test_a_training_run_takes_a_new_rate_and_report_and_keeps_its_weights(tmp_path, launch):
    needs("numpy")
    script = write(tmp_path / "train.py", TRAIN)
    training = launch("serve", "train.py", "--patch", ".")
    training.prints("loss 1")
    edit(script, "RATE = 0.0", "RATE = 0.3")
    training.prints("loss 0.000")
    edit(script, "RATE = 0.3", "RATE = 0.0", '3f}")', '3f}", model.weights.round(1))')
    training.prints("loss 0.000 [1. 2. 3.]")
    epochs = [int(line.split()[0]) for line in list(training.out)]
    assert epochs == list(range(len(epochs)))


def test_what_numba_has_compiled_is_refused(project):
    needs("numba")
    app = project.load("app", "import numba\n@numba.njit\ndef f(): return 1\ndef g(): return 5\n")
    assert app.f() == 1
    project.patch("app", "return 5", "return 6")
    assert "f() is compiled" in project.refuses("app", "return 1", "return 2").message


def test_what_numba_has_compiled_under_another_name_is_refused(project):
    needs("numba")
    app = project.load("app", "import numba\ndef f(): return 1\nfast = numba.njit(f)\n")
    assert app.fast() == 1
    assert "f() is compiled" in project.refuses("app", "return 1", "return 2").message


def test_a_torch_model_follows_a_patch_and_the_log_names_a_traced_copy(tmp_path, launch):
    needs("torch")
    script = write(tmp_path / "train.py", TORCH)
    training = launch("serve", "train.py", "--patch", ".")
    wait_until(lambda: "1 1 1" in training.stdout, 120, training.explain)
    edit(script, "x + 1", "x + 2")
    training.prints("2 2 1")
    training.logs("a model that torch.jit.trace() at train.py:")
