"""`hotplug.around`: how wrappers come and go while the program runs."""

import gc
import itertools
import signal
import threading

import pytest

import hotplug
from hotplug.patching import layers

from support.around import tagging, wrapping
from support.common import answering, hammering, plugin, stays, wait_until, write


def test_wrappers_and_hooks_swap_in_one_commit(host, shop, greet):
    def version(number):
        return answering(number) + wrapping("shop:name", f"return {number}")

    def both():
        first, second, third = shop.name(), greet()[0], shop.name()
        with hotplug.pinned():
            return first <= second <= third, shop.name() == greet()[0] == shop.name()

    host.write("a.py", version(0))
    with hammering(both, threads=2) as seen:
        for number in range(1, 40):
            host.write("a.py", version(number))
            host.write("a.py", version(-1) + "raise ValueError")
    assert seen == {"(True, True)"}


def test_a_pin_keeps_an_unloaded_wrapper_until_it_ends(host, shop):
    code = shop.name.__code__
    host.write("a.py", tagging("shop:name", "a"))
    with hotplug.pinned():
        host.remove("a.py")
        host.write("b.py", tagging("shop:add_five", "b"))
        assert (shop.name(), shop.add_five(1)) == ("a(own)", 6)
    assert (shop.name(), shop.add_five(1)) == ("own", "b(6)")
    wait_until(lambda: shop.name.__code__ is code)


def test_a_running_call_ends_on_its_generation_which_is_then_freed(host, shop, probe):
    cleaning = "import hotplug, probe\nhotplug.on_unload(lambda: probe.note('cleaned'))\n"
    host.write("a.py", cleaning + tagging("shop:slow", "old"))
    entered, release, results = threading.Event(), threading.Event(), []
    thread = threading.Thread(target=lambda: results.append(shop.slow(entered, release)))
    thread.start()
    entered.wait(20)
    host.write("a.py", tagging("shop:slow", "new"))
    stays(lambda: not probe.seen)
    release.set()
    thread.join()
    assert results == ["old(own)"]
    wait_until(lambda: probe.seen == ["cleaned"])
    wait_until(lambda: gc.collect() >= 0 and plugin(host, "a").lingering == 0)


@pytest.mark.parametrize("order", list(itertools.permutations(["plugin", "layer"] * 2))[::4])
def test_a_tracer_and_a_wrapper_come_and_go_in_any_order(host, shop, order):
    code, layer, is_loaded = shop.name.__code__, None, False
    for step in order:
        if step == "plugin":
            host.remove("a.py") if is_loaded else host.write("a.py", tagging("shop:name", "a"))
            is_loaded = not is_loaded
        elif layer:
            layer = layer.remove()
        else:
            layer = layers.add_layer(shop.name, lambda inner: lambda: f"t({inner()})")
        below = "a(own)" if is_loaded else "own"
        assert shop.name() == (f"t({below})" if layer else below)
        assert layers.original_code(shop.name) is code
    assert shop.name.__code__ is code


def test_two_hosts_wrap_one_function_and_a_stop_undoes_it(make_host, shop):
    code, one, two = shop.name.__code__, make_host("one"), make_host("two")
    for tag, each in (("a", one), ("b", two)):
        each.write("tag.py", tagging("shop:name", tag))
        each.start()
    assert shop.name() == "b(a(own))"
    one.stop()
    assert shop.name() == "b(own)"
    two.stop()
    assert shop.name.__code__ is code


def test_a_required_plugin_cannot_drop_its_wrapper(make_host, shop):
    host = make_host(require=["guard"])
    host.write("guard.py", tagging("shop:name", "guard"))
    host.start()
    host.write("guard.py", "pass")
    assert "no longer answers shop:name" in plugin(host, "guard").problem.message
    assert shop.name() == "guard(own)"


@pytest.mark.long
@pytest.mark.parametrize("first_off", ["trace", "plugin"])
@pytest.mark.parametrize("first_on", ["trace", "plugin"])
def test_the_trace_command_and_a_wrapper_come_and_go_in_any_order(
    tmp_path, launch, first_on, first_off
):
    write(
        tmp_path / "app.py",
        """
        import time

        def name():
            return "own"

        CODE = name.__code__

        def main():
            while True:
                print(name(), name.__code__ is CODE)
                time.sleep(0.02)
        """,
    )
    path, tracers = tmp_path / "plugins/a.py", []
    path.parent.mkdir()
    app = launch("serve", "app:main")
    app.prints("own True")

    def traces_again():
        count = tracers[0].stdout.count("app:name")
        wait_until(lambda: tracers[0].stdout.count("app:name") > count, explain=tracers[0].explain)

    for step in sorted(["trace", "plugin"], key=first_on.__ne__):
        if step == "trace":
            tracers.append(launch("trace", "app:name", "-n", 100_000, "-d", 150))
        else:
            write(path, tagging("app:name", "a"))
            app.prints("a(own)")
        if tracers:
            traces_again()
    if first_off == "trace":
        tracers[0].end(signal.SIGINT)
        printed = len(app.out)
        wait_until(lambda: len(app.out) > printed + 2)
        assert app.out[-1] == "a(own) False"
        path.unlink()
    else:
        path.unlink()
        wait_until(lambda: app.out[-1].startswith("own"))
        traces_again()
        tracers[0].end(signal.SIGINT)
    app.prints("own True")


@pytest.mark.long
def test_calls_never_fail_while_a_function_is_wrapped_and_restored(host, shop):
    def call():
        return shop.add_five(1), list(shop.items(1)) and shop.ran.clear()

    source = tagging("shop:add_five", "a") + wrapping("shop:items", "return call(*args)")
    host.write("a.py", source)
    with hammering(call, threads=3) as seen:
        for _ in range(30):
            host.disable("a")
            host.enable("a")
    assert seen <= {"('a(6)', None)", "(6, None)"}
