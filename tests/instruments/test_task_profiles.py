"""`profile --mode tasks`: where asyncio tasks and greenlets wait."""

import asyncio
import contextlib
import gc
import json
import weakref

import pytest

import hotplug
from hotplug.instruments.profile import summary

from support.common import needs_gil, run, wait_until, write
from support.profiles import known_profile


@pytest.fixture(params=["asyncio", "uvloop"])
def run_loop(request):
    return pytest.importorskip(request.param).run


async def leaf():
    await asyncio.sleep(600)


async def through_await():
    await asyncio.create_task(leaf())


async def through_gather():
    await asyncio.gather(asyncio.sleep(0), asyncio.gather(leaf()))


async def through_wait():
    await asyncio.wait([asyncio.create_task(leaf())])


async def through_wait_for():
    await asyncio.wait_for(leaf(), 600)


async def through_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(leaf())


def profile_of(host, run_loop, *coroutines, **options):
    """Profile these coroutines, once they have all settled down. The main task is left out."""

    async def main():
        tasks = [asyncio.create_task(each) for each in coroutines]
        for _ in range(20):
            await asyncio.sleep(0)
        profile = await asyncio.to_thread(sampled, host, **{"mode": "tasks"} | options)
        assert not any(task.done() for task in tasks)
        return profile

    return run_loop(main())


def sampled(host, least=3, **options):
    def enough():
        profile = host.attach("profile", duration=0.2, **options).result
        return profile.samples >= least and profile

    return wait_until(enough)


def own_paths(profile):
    """The seconds by stack, with only the functions and spans of this file, and without `main`."""
    found = {}
    for _, frames, seconds in profile.stacks():
        names = [f.function.rpartition(".")[2] for f in frames if f.file in (__file__, "")]
        if "main" not in names:
            found["/".join(names)] = found.get("/".join(names), 0) + seconds
    return found


def test_a_task_counts_beneath_the_one_that_waits_for_it(host, run_loop):
    parents = [through_await, through_gather, through_wait, through_wait_for, through_group]
    profile = profile_of(host, run_loop, *(parent() for parent in parents))
    found = own_paths(profile)
    assert found.keys() == {f"{parent.__name__}/leaf" for parent in parents}
    assert list(found.values()) == pytest.approx([profile.seconds / 6] * 5)
    assert 0 < profile.seconds / 6 <= profile.duration
    assert summary.hottest_lines(profile)[0].text == "await asyncio.sleep(600)"


def test_a_task_that_waits_for_no_task_counts_itself(host, run_loop):
    async def gathers_futures():
        await asyncio.gather(asyncio.Future(), asyncio.sleep(0))

    async def busy_in_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(leaf())
            await asyncio.wait_for(asyncio.Future(), 600)

    found = own_paths(profile_of(host, run_loop, gathers_futures(), busy_in_group()))
    assert found.keys() == {"gathers_futures", "busy_in_group", "leaf"}


def test_a_plugin_and_its_span_get_the_time_of_the_tasks_that_it_waits_for(host):
    @host.hookpoint()
    async def fetch(): ...

    host.write("slow.py", SLOW)

    async def handler():
        with hotplug.span("request"):
            await fetch()

    profile = profile_of(host, asyncio.run, handler())
    assert summary.by_plugin(profile)["slow", 1] == pytest.approx(profile.seconds * 2 / 3)
    assert summary.by_name(profile, "span") == {"request": pytest.approx(profile.seconds * 2 / 3)}


SLOW = """
import asyncio
from hotplug import hookimpl

@hookimpl
async def fetch():
    await asyncio.gather(asyncio.sleep(600), asyncio.sleep(600))
"""


def test_a_task_that_blocks_its_loop_shows_the_blocking_call(host, run_loop):
    def blocking():
        return sampled(host, mode="tasks")

    async def handler():
        return blocking()

    assert any(path.startswith("handler/blocking") for path in own_paths(run_loop(handler())))


@pytest.mark.long
def test_a_random_few_stand_for_many_tasks(host):
    async def other():
        await asyncio.sleep(600)

    async def parent():
        await asyncio.gather(*(leaf() for _ in range(1500)), *(other() for _ in range(500)))

    async def main():
        task = asyncio.create_task(parent())
        await asyncio.sleep(0.01)
        return [await asyncio.to_thread(sampled, host, 1, mode="tasks") for _ in range(10)], task

    profiles = asyncio.run(main())[0]
    leaves, others = (
        sum(own_paths(p).get(f"parent/{n}", 0) for p in profiles) for n in ("leaf", "other")
    )
    assert leaves / (leaves + others) == pytest.approx(0.75, abs=0.15)
    assert 200 < (leaves + others) / sum(profile.duration for profile in profiles) <= 2002


def test_ended_tasks_that_the_program_keeps_do_not_hide_the_others(host):
    async def main():
        kept = [asyncio.create_task(asyncio.sleep(0)) for _ in range(5000)]
        await asyncio.gather(*kept)
        tasks = [asyncio.create_task(each) for each in (leaf(), through_gather())]
        for _ in range(20):
            await asyncio.sleep(0)
        return await asyncio.to_thread(sampled, host, 1, mode="tasks"), tasks

    profile, _ = asyncio.run(main())
    share = pytest.approx(profile.seconds / 3)
    assert own_paths(profile) == {"leaf": share, "through_gather/leaf": share}


def test_ended_greenlets_that_the_program_keeps_do_not_hide_the_others(host):
    needs_gil()
    greenlet = pytest.importorskip("greenlet")

    def first():
        greenlet.getcurrent().parent.switch()

    def second():
        greenlet.getcurrent().parent.switch()

    kept = [greenlet.greenlet(each) for each in (first, second, *[int] * 5000)]
    for each in kept:
        each.switch()
    found = own_paths(sampled(host, 1, mode="tasks"))
    assert found["first"] == pytest.approx(found["second"])


def test_tasks_that_wait_in_a_circle_or_come_and_go_do_no_harm(host):
    async def waits_for(others):
        await others.pop()

    async def main():
        first, second = [], []
        second.append(asyncio.create_task(waits_for(first)))
        first.append(asyncio.create_task(waits_for(second)))
        with host.attach("profile", mode="tasks", rate=1000, duration=0.5) as attachment:
            while attachment.is_attached:
                child = asyncio.create_task(asyncio.sleep(0))
                await asyncio.wait_for(asyncio.gather(child, asyncio.sleep(0)), 600)
        return attachment.result, weakref.ref(child)

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    with contextlib.closing(loop):
        profile, child = loop.run_until_complete(main())
    gc.collect()
    assert profile.samples
    assert child() is None


def test_a_wall_profile_of_an_idle_loop_suggests_this_mode(host, run_loop):
    profile = profile_of(host, run_loop, leaf(), mode="wall")
    assert any("--mode tasks" in note for note in profile.notes)
    assert not any("--mode tasks" in note for note in sampled(host).notes)


def test_the_summary_gives_its_margin_of_error_where_the_rate_was_not_reached():
    profile = known_profile()
    profile.samples, profile.asked_samples = 400, 420
    assert summary.notes(profile) == []
    profile.asked_samples = 800
    (note,) = summary.notes(profile)
    assert "only 400 of 800 samples" in note
    assert "off by 4.9 points" in note


GEVENT = """
from gevent import monkey; monkey.patch_all()
import time, gevent

def query():
    time.sleep(0.02)

def main():
    while True:
        gevent.joinall([gevent.spawn(query) for _ in range(9)])
"""


@pytest.mark.long
def test_the_command_shows_where_short_lived_greenlets_wait(launch, tmp_path):
    pytest.importorskip("gevent")
    write(tmp_path / "app.py", GEVENT)
    (tmp_path / "plugins").mkdir()
    launch("serve", "app:main")
    wait_until(lambda: "9 greenlets: Greenlet at" in run("stacks", cwd=tmp_path).stdout)
    done = run("profile", "--mode", "tasks", "-d", "1", "--json", cwd=tmp_path)
    hottest = json.loads(done.stdout)["lines"][0]
    assert hottest["text"] == "time.sleep(0.02)"
    assert hottest["share"] > 0.7
    assert "--mode tasks" in run("profile", "-d", "0.5", cwd=tmp_path).stdout
