"""The instrument `profile` and `hotplug.span`, from Python."""

import _thread
import asyncio
import contextlib
import gc
import inspect
import queue
import random
import socket
import sys
import threading
import time

import pytest

import hotplug
from hotplug.concurrency import switch_interval
from hotplug.instruments.builtin.torch import lines
from hotplug.instruments.profile import model as profiles
from hotplug.instruments.profile import summary
from hotplug.instruments.stack import spans
from hotplug.instruments.stack.symbolize import MAX_DEPTH

from support.common import DEADLINE, answering, plugin, wait_until
from support.profiles import BURNER, paths, running, share, spin


def sampled(host, enough, **options):
    """The first profile that `enough` accepts, each longer than the last. For loaded machines."""
    for seconds in (0.3, 1, 3, 6):
        profile = host.attach("profile", duration=seconds, **{"rate": 300} | options).result
        with contextlib.suppress(ZeroDivisionError):
            if enough(profile):
                return profile
    pytest.fail(f"no profile was as expected; the last had {sorted(paths(profile))}")


def has(profile, *functions):
    """Whether some stack has these functions, each the direct caller of the next."""
    wanted = "/".join(functions)
    names = (["", *(name.rpartition(".")[2] for name in path), ""] for path in paths(profile))
    return any(f"/{wanted}/" in "/".join(path) for path in names)


def test_python_before_a_system_call_is_not_blamed_on_that_call(host):
    with contextlib.ExitStack() as stack:
        sender, receiver = map(stack.enter_context, socket.socketpair())

        def request():
            spin(100_000)
            sender.send(b"x")
            receiver.recv(1)

        with running(request):
            sampled(host, lambda p: p.samples > 50 and share(p, "spin", of="request") > 0.7)


@pytest.mark.long
def test_wall_mode_counts_waiting_and_cpu_mode_does_not(host):
    def nap():
        time.sleep(0.02)

    def step():
        spin(300_000)
        nap()

    with running(step):
        sampled(host, lambda p: share(p, "nap", of="step") > 0.3)
        sampled(host, lambda p: share(p, "spin", of="step") > 0.9, mode="cpu")


@pytest.mark.parametrize(("mode", "least"), [("wall", 0.3), ("cpu", 0.8)])
def test_a_c_call_that_holds_the_gil_is_not_blamed_on_the_sleep_after_it(host, mode, least):
    def step():
        sum(range(1_000_000))
        time.sleep(0.005)

    def is_seen(profile):
        hot = summary.hottest_lines(profile)
        return sum(line.seconds for line in hot if "sum(" in line.text) / profile.seconds > least

    with running(step):
        sampled(host, is_seen, mode=mode)


def test_idle_threads_and_hotplugs_own_are_left_out(host):
    jobs, lock = queue.Queue(), threading.Lock()
    lock.acquire()
    idlers = [threading.Thread(target=jobs.get, name="idler") for _ in range(20)]
    idlers.append(threading.Thread(target=lambda: lock.acquire(), name="idler"))
    for thread in idlers:
        thread.start()
    try:
        with running(spin):
            me = {threading.current_thread().name}  # which does work, on its way to waiting
            profile = sampled(host, lambda p: {t.name for t in p.tracks} - me == {"worker"})
            whole = sampled(host, lambda p: len(p.tracks) > 21, idle=True)
    finally:
        lock.release()
        for _ in idlers:
            jobs.put(None)
    assert [note for note in profile.notes if "idle threads" in note]
    assert not [track for track in whole.tracks if track.name.startswith("hotplug")]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has other threads' CPU clocks")
@pytest.mark.parametrize("mode", ["wall", "cpu"])
def test_a_blocked_thread_that_threading_does_not_list_is_left_out(host, mode):
    def blocked():
        begun.set()
        lock.acquire()

    begun, lock = threading.Event(), threading.Lock()
    with lock, running(spin):
        _thread.start_new_thread(blocked, ())
        assert begun.wait(DEADLINE)
        sampled(host, lambda p: has(p, "spin") and not has(p, "blocked"), mode=mode)


def test_waiting_inside_a_hook_call_is_never_idle(host, greet, probe):
    probe.done = threading.Event()
    source = "import probe, hotplug\n@hotplug.hookimpl\ndef greet(): probe.done.wait()"
    host.write("slow.py", source)
    with running(spin), running(greet, "caller"):
        try:
            sampled(host, lambda p: summary.by_plugin(p).get(("slow", 1), 0) > 0.3 * p.seconds)
        finally:
            probe.done.set()


def test_a_background_job_counts_for_its_plugin(host):
    job = "import hotplug\n@hotplug.background\ndef job(stop):\n  while not stop.is_set(): 2**999"
    host.write("job.py", job)
    sampled(host, lambda p: ("job", 1) in summary.by_plugin(p))


def test_a_reload_shows_both_generations_with_their_own_source_and_keeps_neither(host, greet):
    def across_a_reload():
        host.write("hot.py", BURNER.format(mark="first"))
        with running(greet), host.attach("profile", rate=500, duration=60) as attachment:
            time.sleep(0.3)
            host.write("hot.py", BURNER.format(mark="second"))
            number = plugin(host, "hot").generation
            wait_until(lambda: gc.collect() >= 0 and plugin(host, "hot").lingering == 0)
            time.sleep(0.3)
        hot = [line for line in summary.hottest_lines(attachment.result) if line.frame.line == 5]
        seen = {line.frame.generation: line.text.rpartition("# ")[2] for line in hot}
        return seen == {number - 1: "first", number: "second"} and attachment.result

    profile = wait_until(across_a_reload)
    assert has(profile, "loop", "greet"), "hotplug's frames between the two are hidden"


def test_stacks_are_of_one_moment(host):
    def before():
        spin(30)

    def inside():
        spin(30)

    def step():
        before()
        with hotplug.span("region"):
            inside()

    def has_enough():
        taken.append(host.attach("profile", duration=0.5, rate=2000).result)
        return sum(profile.samples for profile in taken) > 400

    taken = []
    with running(step):
        wait_until(has_enough, 3 * DEADLINE)
    seen = paths(profiles.merged(taken))
    tails = {tuple(name.rpartition(".")[2] for name in path[1:]) for path in seen}
    ours = {tail for tail in tails if "spin" in tail}
    assert ours == {("step", "before", "spin"), ("step", "region", "inside", "spin")}


def test_coroutines_appear_under_each_other_with_their_spans(host):
    @hotplug.span("decorated")
    async def fetch():
        await asyncio.sleep(0)
        spin(100_000)

    async def handler(name):
        with hotplug.span(name):
            await fetch()

    async def both():
        await asyncio.gather(handler("a"), handler("b"))

    def serve():
        asyncio.run(both())

    def is_readable(profile):
        return all(has(profile, "serve", "handler", n, "decorated", "fetch") for n in "ab")

    with running(serve):
        assert not has(sampled(host, is_readable), "a", "b")


def test_a_span_opened_before_attaching_or_by_a_context_manager_is_seen(host):
    @contextlib.contextmanager
    def phase():
        with hotplug.span("managed"):
            yield

    def epoch():
        with contextlib.ExitStack() as stack, phase():
            stack.enter_context(hotplug.span("stacked"))
            while not done.is_set():
                spin()

    done = threading.Event()
    with running(epoch):
        try:
            sampled(host, lambda p: has(p, "epoch", "managed", "stacked", "spin"))
        finally:
            done.set()
    assert not spans.OPEN


def test_span_as_a_decorator_keeps_each_kind_of_function():
    @hotplug.span("s")
    def numbers(start: int = 1):
        """Docs."""
        return (yield start)

    @hotplug.span("s")
    async def stream():
        try:
            yield (yield 1)
        except KeyError:
            yield "caught"

    async def drive():
        items = stream()
        seen = [await anext(items), await items.asend(2), await items.athrow(KeyError())]
        return seen + [item async for item in items]

    assert inspect.isgeneratorfunction(numbers) and inspect.isasyncgenfunction(stream)
    assert (str(inspect.signature(numbers)), numbers.__doc__) == ("(start: int = 1)", "Docs.")
    assert list(numbers(4)) == [4] and asyncio.run(drive()) == [1, 2, "caught"]
    with pytest.raises(ZeroDivisionError):
        hotplug.span("s")(lambda: 1 / 0)()
    assert not spans.OPEN
    with pytest.raises(hotplug.UsageError, match="needs a name"):
        hotplug.span(numbers)


@pytest.mark.long
def test_nothing_is_left_after_detaching(host):
    def state():
        return sys.getswitchinterval(), sys.gettrace(), gc.isenabled(), random.getstate()

    before = state()
    with running(spin), running(spin):
        for mode in ("wall", "cpu") * 5:
            with host.attach("profile", mode=mode), host.attach("profile", rate=1000):
                time.sleep(0.01)
    assert state() == before
    wait_until(lambda: not [t for t in threading.enumerate() if "instrument" in t.name])


def test_memory_is_bounded(host, monkeypatch):
    monkeypatch.setattr(profiles, "MAX_STACKS", 300)
    monkeypatch.setattr(profiles, "MAX_SLICES", 10)
    depths = random.Random(1)

    def descend(depth):
        return spin() if depth == 0 else descend(depth - 1)

    with running(lambda: descend(depths.randrange(600))):
        profile = sampled(host, lambda p: len(p.notes) >= 3)
    assert len(profile.nodes) <= 300 and sum(len(t.slices) for t in profile.tracks) <= 10
    assert max(map(len, paths(profile))) <= 256


def test_the_lines_of_a_thread_that_already_runs_can_be_followed():
    """What `--using torch` is built on, here without torch, so on every version of Python."""

    def forever():
        while not done:
            count[0] += 1

    done, count, seen = [], [0], set()
    follower = lines.LineFollower(lambda frame: frame and seen.add((frame.f_code, frame.f_lineno)))
    with running(forever):
        wait_until(lambda: count[0])
        follower.start()
        try:
            wait_until(lambda: (forever.__code__, forever.__code__.co_firstlineno + 2) in seen)
        finally:
            follower.stop()
            reached = count[0]
            wait_until(lambda: count[0] > reached + 2)
            seen.clear()
            wait_until(lambda: count[0] > reached + 100_000)
            done.append(True)
    assert not seen and threading.gettrace() is None


@pytest.mark.long
def test_a_short_wait_after_a_long_one_on_the_same_line_counts_for_its_own_caller(host):
    def wait(seconds):
        time.sleep(seconds)

    def brief():
        wait(0.08)

    def step():
        wait(0.4)
        brief()

    with running(step):
        profiles = (host.attach("profile", duration=3.84, idle=True).result for _ in range(3))
        assert any(0.135 < share(each, "brief", of="step") < 0.2 for each in profiles)


def test_a_job_that_waits_for_its_stop_is_idle(host):
    job = "import hotplug\n@hotplug.background\ndef job(stop):\n  while not stop.wait(0.1): pass"
    host.write("job.py", job)
    with running(spin):
        sampled(host, lambda p: summary.by_plugin(p).get(("job", 1), 0) < 0.1 * p.seconds)


def test_a_plugin_between_two_deep_stacks_keeps_its_time(host, greet):
    host.write("middle.py", answering("name()"))

    def down(levels, then):
        return down(levels - 1, then) if levels else then()

    with running(lambda: down(200, lambda: greet(lambda: down(200, lambda: spin(500_000))))):
        profile = sampled(
            host, lambda p: summary.by_plugin(p).get(("middle", 1), 0) / p.seconds > 0.8
        )
    assert max(len(frames) for _, frames, _ in profile.stacks()) <= MAX_DEPTH


@pytest.mark.parametrize("namespace", ["{}", "globals()"])
def test_time_in_generated_code_goes_to_the_line_that_called_it(host, greet, namespace):
    made = f"made = eval('lambda: sum(n for n in range(100_000))', {namespace})"
    host.write("maker.py", answering("made()", made))
    with running(greet):
        sampled(host, lambda p: [h.text for h in summary.hottest_lines(p)[:1]] == ["return made()"])


def test_a_dip_of_the_switch_interval_is_not_taken_for_the_programs_own():
    before = sys.getswitchinterval()
    try:
        dip = switch_interval.lower_with_dips("sampler", 2e-3, 101e-6)
        list(dip.down())
        assert sys.getswitchinterval() == dip.short < dip.usual
        switch_interval.lower("reload", 1e-3)
        switch_interval.restore("sampler")
        switch_interval.restore("reload")
        assert sys.getswitchinterval() == before

        dip = switch_interval.lower_with_dips("sampler", 2e-3, 101e-6)
        sys.setswitchinterval(0.25)
        list(dip.down()), list(dip.up())
        switch_interval.restore("sampler")
        assert sys.getswitchinterval() == 0.25
    finally:
        sys.setswitchinterval(before + 1e-9)


def test_the_end_of_a_dip_is_not_taken_for_the_programs_own_interval():
    before = sys.getswitchinterval()
    try:
        dip = switch_interval.lower_with_dips("sampler", 2e-3, 101e-6)
        list(dip.down())
        switch_interval.lower("second sampler", dip.short)
        list(dip.up())
        switch_interval.restore("sampler")
        switch_interval.restore("second sampler")
        assert sys.getswitchinterval() == before
    finally:
        sys.setswitchinterval(before + 1e-9)
