"""Real servers that run themselves again."""

import os
import signal
import sys

import pytest

from support.common import free_port, needs, run, saying, wait_until, write
from support.operating import HOOKS, command, processes
from support.servers import GUNICORN, START, TASKS, WEB, all_answer, all_have, get

MANAGE = """
import os, sys
from django.core.management import execute_from_command_line
{start}
execute_from_command_line(sys.argv)
"""
SITE = """
import os
from django.http import JsonResponse
from django.urls import path
from hooks import greet
SECRET_KEY, DEBUG, ROOT_URLCONF = "not secret", True, __name__
urlpatterns = [path("", lambda request: JsonResponse([os.getpid(), greet()], safe=False))]
"""


@pytest.fixture(autouse=True)
def files(tmp_path):
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "plugins/hello.py", saying("one"))


@pytest.mark.long
@pytest.mark.parametrize("target", ["-m gunicorn", "gunicorn"])
def test_gunicorn_s_upgrade_keeps_the_plugins_and_a_rollback(launch, tmp_path, target):
    write(tmp_path / "web.py", WEB.format(start=""))
    port = free_port()
    server = launch("serve", *target.split(), "--", *GUNICORN.format(port=port).split()[1:])
    all_answer(port, ["one"], server)
    write(tmp_path / "plugins/hello.py", saying("two"))
    assert command("reload").exit_code == command("rollback", "hello").exit_code == 0
    server.popen.send_signal(signal.SIGUSR2)
    processes(6, server.explain)
    server.popen.terminate()
    assert server.popen.wait(30) == 0
    processes(3, server.explain)
    all_answer(port, ["one"], server)
    write(tmp_path / "plugins/hello.py", saying("three"))
    assert command("reload").exit_code == 0
    all_answer(port, ["three"], server)


@pytest.mark.long
def test_celery_s_restart_keeps_the_plugins(launch, tmp_path):
    write(tmp_path / "tasks.py", TASKS.format(start=""))
    (tmp_path / "queue").mkdir()
    arguments = ["-A", "tasks", "worker", "-c1", "--without-mingle", "--loglevel=info"]
    worker = launch("serve", "-m", "celery", "--", *arguments)
    before = processes(2, worker.explain)
    worker.logs(" ready.", 60)
    worker.popen.send_signal(signal.SIGHUP)
    wait_until(lambda: worker.stderr.count(" ready.") == 2, 60, worker.explain)
    assert processes(2, worker.explain)[1] != before[1]
    write(tmp_path / "plugins/hello.py", saying("two"))
    wait_until(lambda: all_have("generation", 2, 2), explain=worker.explain)
    run("-c", "import tasks; tasks.record.delay('out')", cwd=tmp_path, command=[sys.executable])
    out = tmp_path / "out"
    wait_until(lambda: out.exists() and out.read_text() == "['two']", 60, worker.explain)
    assert "internal error" not in worker.stderr


@pytest.mark.slow
@pytest.mark.parametrize("target", ["manage.py", "-m django", "django-admin", ""])
def test_django_s_development_server_has_the_plugins(launch, tmp_path, target):
    needs("django")
    write(tmp_path / "manage.py", MANAGE.format(start="" if target else START))
    site = write(tmp_path / "shop.py", SITE)
    port = free_port()
    arguments, env = ["runserver", f"127.0.0.1:{port}"], {"DJANGO_SETTINGS_MODULE": "shop"}
    if target:
        server = launch("serve", *target.split(), "--", *arguments, env=env)
    else:
        server = launch("manage.py", *arguments, command=[sys.executable], env=env)
    wait_until(lambda: get(port)[1] == ["one"], 60, server.explain)
    child = processes(2, server.explain)[1]
    assert command("disable", "hello").exit_code == 0

    def has_restarted():
        if (pid := get(port)[0]) == child:  # A later touch would restart the new child too.
            os.utime(site)  # Django may not have taken note of the file's time yet.
        return pid not in (None, child)

    wait_until(has_restarted, 60, server.explain)
    wait_until(lambda: get(port)[1] == [], 60, server.explain)
    write(tmp_path / "plugins/hello.py", saying("two"))
    assert command("enable", "hello").exit_code == 0
    wait_until(lambda: get(port)[1] == ["two"], 60, server.explain)
