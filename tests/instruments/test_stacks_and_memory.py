"""The instruments `stacks` and `memory`, attached from Python."""

import asyncio
import ctypes
import gc
import platform
import sys
import sysconfig
import threading
import tracemalloc
import types
import zlib

import pytest

import hotplug
from hotplug.base.errors import HotplugError
from hotplug.instruments.builtin import memory

from support.common import answering, hammering, saying, wait_until
from support.tracing import SHOP, make_module

LEAK = "import json\nKEPT = []"
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs malloc_trim")


def functions(stacked):
    return [frame["function"].rpartition(".")[2] for frame in stacked["frames"]]


@pytest.mark.long
def test_a_thread_in_a_retired_generation_shows_the_source_as_loaded(host, greet):
    host.write("a.py", answering("name.wait()"))
    release = threading.Event()
    thread = threading.Thread(target=greet, args=(release,), name="stuck")
    thread.start()

    def stuck():
        (found,) = [t for t in host.attach("stacks").result["threads"] if t["name"] == "stuck"]
        return found["frames"]

    try:
        wait_until(stuck)
        host.write("a.py", saying("two"))
        frame = stuck()[0]
    finally:
        release.set()
        thread.join()
    assert (frame["plugin"], frame["generation"], frame["line"]) == ("a", 1, 4)
    assert frame["text"] == "return name.wait()"


def test_tasks_show_what_they_await_with_spans(host):
    async def inner():
        await asyncio.sleep(600)
        yield

    async def outer():
        with hotplug.span("waiting"):
            async for _ in inner():
                pass

    async def main():
        asyncio.current_task().set_name("looker")
        task = asyncio.create_task(outer(), name="sleeper")
        await asyncio.sleep(0)
        found = tasks_of(host)
        task.cancel()
        return found

    tasks = asyncio.run(main())
    assert functions(tasks["sleeper"]) == ["outer", "waiting", "inner", "sleep"]
    assert functions(tasks["looker"])[:2] == ["main", "tasks_of"]
    assert (tasks["sleeper"]["state"], tasks["looker"]["state"]) == ("waiting", "running")


def tasks_of(host):
    return {task["name"]: task for task in host.attach("stacks").result["tasks"]}


def test_a_task_is_followed_through_await_wrappers_and_a_trace(host, tmp_path, monkeypatch):
    shop = make_module("shop", SHOP, tmp_path, monkeypatch)

    class Pending:
        def __await__(self):
            return shop.fetch("a", asyncio.Event()).__await__()

    async def outer():
        await Pending()

    async def main():
        task = asyncio.create_task(outer(), name="sleeper")
        await asyncio.sleep(0)
        found = tasks_of(host)
        task.cancel()
        return found

    with host.attach("trace", target="shop:fetch"):
        assert functions(asyncio.run(main())["sleeper"]) == ["outer", "fetch", "wait"]


def test_tasks_are_found_after_the_program_froze_its_heap(host):
    async def main():
        asyncio.current_task().set_name("frozen")
        gc.freeze()
        try:
            return tasks_of(host)
        finally:
            gc.unfreeze()

    assert "frozen" in asyncio.run(main())


@pytest.mark.long
def test_tasks_that_come_and_go_on_other_threads_are_read_safely(host):
    async def steps(depth):
        await (steps(depth - 1) if depth else asyncio.sleep(0))

    async def main():
        rounds = 0
        while (rounds := rounds + 1) <= 20 or lasting.is_set():
            await asyncio.gather(*(steps(5) for _ in range(10)))

    lasting = threading.Event()  # or a loop may end while a slow machine is still looking for it
    with hammering(lambda: asyncio.run(main()), threads=2) as seen:
        lasting.set()
        try:
            wait_until(lambda: any("steps" in functions(task) for task in tasks_of(host).values()))
        finally:
            lasting.clear()
        for _ in range(10):
            assert all(task["state"] in ("running", "waiting") for task in tasks_of(host).values())
    assert seen == {"None"}


def growth_during(host, action, **options):
    with host.attach("memory", duration=600, **options) as watch:
        action()
    return watch.result["growth"]


def test_growth_is_charged_to_the_plugin_line_that_called_the_library(host, greet):
    host.write("leak.py", answering("KEPT.append(json.dumps('x' * 100_000))", LEAK))
    host.write("tidy.py", answering("len(bytes(1_000_000))"))
    growth = growth_during(host, lambda: [greet() for _ in range(20)])
    worst, line = growth["plugins"][0], growth["lines"][0]
    assert worst["plugin"] == line["plugin"] == "leak"
    assert 2_000_000 < line["bytes"] <= worst["bytes"] <= growth["bytes"] < 2_500_000
    assert line["text"].startswith("return KEPT.append(")
    assert not tracemalloc.is_tracing()


GENERATED = """
import dataclasses
@dataclasses.dataclass
class Page:
    data: bytearray = dataclasses.field(default_factory=bytearray(1_000_000).copy)
KEPT = []
def grow(): KEPT.append(Page())
"""


def test_generated_code_is_charged_to_the_line_that_called_it(host, tmp_path, monkeypatch):
    pages = make_module("pages", GENERATED, tmp_path, monkeypatch)
    assert growth_during(host, pages.grow)["lines"][0]["text"].startswith("def grow()")


INSTALLED = """
import json
KEPT = []
def grow(): KEPT.append(json.dumps("x" * 1_000_000))
def serve(hook): hook()
"""


def test_an_installed_program_is_charged_beneath_a_hook_point(host, tmp_path, monkeypatch):
    program = make_module("program", INSTALLED, tmp_path / "site-packages", monkeypatch)
    hook = host.hookpoint(firstresult=True)(program.grow)
    thread = threading.Thread(target=program.serve, args=(hook,))
    line = growth_during(host, lambda: (thread.start(), thread.join()))["lines"][0]
    assert (line["file"], line["line"]) == (program.__file__, 3)


def test_a_reload_meanwhile_is_noted(host, greet):
    source = answering("KEPT.append(bytes(500_000))", LEAK)
    host.write("leak.py", source)
    growth = growth_during(host, lambda: (host.write("leak.py", source + "\n"), greet()))
    assert growth["lines"][0]["plugin"] == "leak"
    assert "leak reloaded meanwhile" in growth["notes"][0]


def test_the_programs_own_tracemalloc_is_left_running(host):
    tracemalloc.start()
    try:
        kept = [bytes(5_000_000)]
        growth = growth_during(host, lambda: kept.append(bytes(1_000_000)))
        assert tracemalloc.is_tracing()
    finally:
        tracemalloc.stop()
    assert 1_000_000 <= growth["lines"][0]["bytes"] < 1_100_000


def test_it_ends_early_before_its_bookkeeping_grows_large(host, monkeypatch):
    monkeypatch.setattr(memory, "MAX_BOOKKEEPING", 100_000)
    watch = host.attach("memory", duration=600, frames=1)
    kept = [object() for _ in range(20_000)]
    assert watch.wait(60)
    assert "ended early" in watch.result["growth"]["notes"][0]
    assert watch.result["growth"]["lines"][0]["blocks"] >= min(len(kept), 1000)


def test_a_second_watch_is_told_why_not(host):
    with host.attach("memory"), pytest.raises(HotplugError, match="only one tracemalloc"):
        host.attach("memory")


@pytest.mark.long
def test_threads_that_allocate_without_the_gil_survive_the_end(host):
    packed = zlib.compress(bytes(100_000))
    with hammering(lambda: len(zlib.decompress(packed)), threads=3) as seen:
        for _ in range(10):
            host.attach("memory", duration=0.01).wait()
    assert seen == {"100000"}


def trimmed(host):
    result = host.attach("memory", growth=False, trim=True).result
    assert result["growth"] is None
    return result["trim"]


@needs_glibc
def test_trim_gives_back_what_python_objects_held_or_says_why_not(host):
    blocks = [b"x" * (20_000 + number % 2) for number in range(5000)]
    kept = blocks[::100]
    del blocks
    trim = trimmed(host)
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert "cannot be trimmed" in trim["notes"][0]
    else:
        assert trim["freed_bytes"] > 50_000_000
    assert len(kept) == 50


@needs_glibc
def test_trim_gives_back_what_c_code_held(host):
    libc = ctypes.CDLL(None)
    libc.strdup.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    blocks = [libc.strdup(b"x" * 20_000) for _ in range(5000)]
    kept = set(blocks[::100])
    list(map(libc.free, set(blocks) - kept))
    trim = trimmed(host)
    list(map(libc.free, kept))
    assert trim["freed_bytes"] > 50_000_000


def test_trim_empties_torchs_cache_only_on_a_device_in_use(host, monkeypatch):
    reserved = [3000, 1000]
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 1,
        memory_reserved=lambda device: reserved[0],
        empty_cache=lambda: reserved.pop(0),
    )
    idle = types.SimpleNamespace(is_initialized=lambda: False)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda, xpu=idle))
    assert trimmed(host)["torch_bytes"] == 2000


@pytest.mark.slow
def test_trim_with_real_torch_wakes_no_device(host):
    torch = pytest.importorskip("torch")
    assert trimmed(host)["torch_bytes"] == 0
    assert not torch.cuda.is_initialized()
