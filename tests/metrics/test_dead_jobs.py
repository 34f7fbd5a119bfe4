"""Jobs that raise: how they are shown, and `background(restart=True)`."""

import asyncio
import threading

import pytest

from support.common import stays, wait_until
from support.monitoring import kinds
from support.operating import command

KINDS = pytest.mark.parametrize("head", ["def refresh(stop)", "async def refresh()"])


@pytest.fixture(autouse=True)
def loop(host):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    host.use_loop(loop)
    yield
    host.stop()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def job(head, body, decorator="background"):
    above = "import hotplug, probe, time"
    return f"{above}\n@hotplug.{decorator}\n{head}:\n    probe.note(time.monotonic())\n    {body}\n"


@KINDS
def test_a_dead_job_is_named_until_a_reload(host, probe, head):
    host.write("rates.py", job(head, "raise KeyError('eur')"))
    assert wait_until(lambda: kinds(host.health())) == [("dead-job", "rates")]
    for name in ("status", "events", "health"):
        assert "@background refresh has died: KeyError: 'eur'" in command(name).stdout
    assert (host.events[-1].kind, host.events[-1].problem.line) == ("job-died", 5)
    stays(lambda: len(probe.seen) == 1)
    host.write("rates.py", job(head, "return"))
    wait_until(lambda: len(probe.seen) == 2)
    stays(lambda: host.health().ok, 0.1)


@pytest.mark.parametrize("head", ["def serve()", "async def serve()"])
def test_a_generator_that_cannot_begin_is_dead(host, probe, head):
    host.write("a.py", job(head, "yield 1 / 0", "while_live"))
    (dead,) = wait_until(lambda: host.status().dead_jobs)
    assert dead.problem.message.startswith("@while_live serve has died: ZeroDivisionError")


@KINDS
def test_restart_waits_longer_each_time_and_ends_with_a_return(host, probe, head):
    host.write("a.py", job(head, "assert len(probe.seen) > 2", "background(restart=True)"))
    wait_until(lambda: len(probe.seen) == 3 and host.health().ok)
    first, second, third = probe.seen
    assert second - first >= 0.25 and third - second >= 0.5
    assert "starts again after 0.5 s" in host.events[-1].problem.message
    stays(lambda: len(probe.seen) == 3)


@KINDS
def test_a_retired_job_does_not_restart_or_hold_up_its_successor(host, probe, head):
    host.write("a.py", job(head, "1 / 0", "background(restart=True)"))
    wait_until(lambda: len(probe.seen) == 2)
    host.write("a.py", job(head, "probe.note('new')"))
    wait_until(lambda: probe.seen[-1] == "new")
    stays(lambda: probe.seen[-1] == "new" and host.health().ok, 0.7)


def test_a_job_that_raises_as_it_is_stopped_has_not_died(host, probe):
    host.write("a.py", job("def refresh(stop)", "stop.wait(); 1 / 0", "background(restart=True)"))
    wait_until(lambda: probe.seen)
    host.write("a.py", job("def refresh(stop)", "stop.wait()"))
    wait_until(lambda: len(probe.seen) == 2)
    stays(lambda: len(probe.seen) == 2 and host.events[-1].kind == "reloaded")
