"""`stacks --locals`, and the greenlets that `stacks` shows."""

import asyncio
import contextlib
import gc
import json
import sys
import threading
import weakref

import pytest

import hotplug
from hotplug.base import log

from support.common import DEADLINE, needs, needs_gil, run, wait_until, write
from support.profiles import running


def frames_of(host, kind="threads"):
    found = host.attach("stacks", locals=True).result[kind]
    return {f["function"].rpartition(".")[2]: f for each in found for f in each["frames"]}


@contextlib.contextmanager
def stopped_in(function):
    """Run a function on a thread. The block runs while it is in the `pause` that it is given."""
    arrived, release = threading.Event(), threading.Event()
    thread = threading.Thread(target=function, args=(lambda: (arrived.set(), release.wait()),))
    thread.start()
    try:
        assert arrived.wait(DEADLINE)
        yield
    finally:
        release.set()
        thread.join()


def variables(host, function):
    with stopped_in(function):
        return frames_of(host)[function.__name__]["locals"]


def test_built_in_values_are_shown_cut_short(host):
    outer = 1.5

    def work(pause):
        order = {"id": 7, "items": [("tea",), None, {1}], "none": set()}
        long, many, huge, gone = "x" * 10**6, list(range(1000)), 1 << 10**6, 0
        del gone
        pause()
        return lambda: (order, outer), long, many, huge

    assert variables(host, work) == {
        "pause": "<function>",
        "order": "{'id': 7, 'items': [(...), None, {...}], 'none': set()}",
        "long": "'" + "x" * 196 + "...",
        "many": "[0, 1, 2, 3, 4, 5, ... 994 more]",
        "huge": "<int of 1,000,001 bits>",
        "outer": "1.5",
    }


def test_none_of_the_programs_code_runs(host):
    ran = []

    def spy(*arguments):
        if threading.current_thread().name.startswith("hotplug-"):
            ran.append(arguments)
        return 0

    names = ("__repr__", "__eq__", "__hash__", "__len__", "__iter__", "__bool__", "__getattr__")
    spies = dict.fromkeys(names, spy)
    meta = type("Meta", (type,), spies)
    kinds = [meta("Odd", (base,), spies | {"__class__": property(spy)}) for base in (object, list)]

    def work(pause):
        values = [kind() for kind in kinds]
        pause()
        return values

    assert variables(host, work)["values"] == "[<Odd>, <Odd>]"
    assert not ran


def test_a_secret_stays_hidden_even_where_a_text_is_cut_inside_it(host):
    def work(pause):
        key = hotplug.Secret("swordfish-" + "9" * 300)
        headers, raw = {"auth": f"Bearer {key.reveal()}"}, key.reveal().encode()
        pause()
        return headers, raw

    found = variables(host, work)
    assert (found["key"], found["raw"]) == ("<Secret>", "b'<secret>'")
    assert found["headers"] == "{'auth': 'Bearer <secret>'}"


def test_hotplugs_own_frames_show_nothing(host, monkeypatch):
    monkeypatch.setattr(log, "verbose", True)
    threads = host.attach("stacks", locals=True).result["threads"]
    own = [f for t in threads for f in t["frames"] if f["function"] == "Attachment.result"]
    own += [t["frames"][-1] for t in threads if t["own"]]
    assert own
    assert [frame["locals"] for frame in own] == [{}] * len(own)


def test_a_value_that_was_shown_is_freed_when_the_program_drops_it(host):
    class Model:
        pass

    freed = []

    def work(pause):
        model = Model()
        reference = weakref.ref(model)
        pause()
        del model
        freed.append(reference() is None)

    assert variables(host, work)["model"].endswith("Model>")
    assert freed == [True]


@pytest.mark.long
def test_threads_that_run_on_are_read_safely(host):
    def churn(depth=5):
        table = {n: [n] for n in range(20)}
        while table:
            table.popitem()
        return churn(depth - 1) if depth else None

    with running(churn) as thread:
        for _ in range(5):
            wait_until(lambda: "depth" in frames_of(host).get("churn", {}).get("locals", ()))
        assert thread.is_alive()


def test_each_task_has_its_own_variables(host):
    async def handle(number):
        await asyncio.sleep(600)

    async def main():
        tasks = [asyncio.create_task(handle(n), name=f"handler {n}") for n in range(70)]
        await asyncio.sleep(0)
        return host.attach("stacks", locals=True).result["tasks"], tasks

    found = {task["name"]: task["frames"][0]["locals"] for task in asyncio.run(main())[0]}
    assert all(found[f"handler {n}"] == {"number": str(n)} for n in range(70))


def test_waiting_greenlets_are_shown(host):
    greenlet = pytest.importorskip("greenlet")
    needs_gil()

    def parked(number):
        greenlet.getcurrent().parent.switch()

    gc.collect()
    waiting, unstarted = greenlet.greenlet(parked), greenlet.greenlet(parked)
    waiting.name, unstarted.name = "waiting", "unstarted"
    waiting.switch(3)
    found = {g["name"]: g for g in host.attach("stacks", locals=True).result["greenlets"]}
    waiting.switch()
    (frame,) = found["waiting"]["frames"]
    assert (frame["text"], frame["locals"]["number"]) == (
        "greenlet.getcurrent().parent.switch()",
        "3",
    )
    assert "unstarted" not in found


@pytest.mark.process
@pytest.mark.skipif("t" not in sys.abiflags, reason="it needs a free-threaded build")
def test_without_the_gil_a_search_for_greenlets_does_not_freeze_the_program(tmp_path):
    needs("greenlet")
    program = "import greenlet, hotplug\n"
    program += "print(hotplug.start().attach('stacks').result['greenlets'])"
    done = run("-c", program, cwd=tmp_path, command=[sys.executable], env={"PYTHON_GIL": "0"})
    assert done.stdout == "[]\n" and "waiting greenlets cannot be found" in done.stderr


CRASHING = """
import os
RATES = {"usd": 1}

def convert(amount, currency):
    return amount * RATES[currency]

convert(12, "eur")
"""


def test_the_command_shows_where_a_held_program_crashed(launch, tmp_path):
    write(tmp_path / "app.py", CRASHING)
    (tmp_path / "plugins").mkdir()
    launch("serve", "--hold-on-error", "app.py")
    wait_until(lambda: "in convert" in run("stacks", cwd=tmp_path).stdout)
    said = run("stacks", "--locals", cwd=tmp_path).stdout
    assert "RATES[currency]\n      amount = 12\n      currency = 'eur'\n" in said
    (host,) = json.loads(run("stacks", "--locals", "--json", cwd=tmp_path).stdout)["hosts"]
    assert host["threads"][0]["frames"][0]["locals"] == {"RATES": "{'usd': 1}"}
