"""`hotplug.around`: a wrapper that raises, with and without `errors="isolate"`."""

import asyncio
import functools

import pytest

from support.around import ASYNC, ISOLATE, wrapping
from support.common import plugin


def test_a_wrappers_errors_pass_with_a_note_and_the_originals_without(host, shop):
    source = wrapping("shop:name", "raise ValueError") + wrapping("shop:fails", "return call()")
    host.write("a.py", source)
    with pytest.raises(ValueError) as ours:
        shop.name()
    with pytest.raises(KeyError) as theirs:
        shop.fails()
    assert "plugin a, generation 1, at " in ours.value.__notes__[0]
    assert "a.py:4" in ours.value.__notes__[0]
    assert not hasattr(theirs.value, "__notes__")
    assert plugin(host, "a").errors == 1


@pytest.mark.parametrize(
    "body", [["1 / 0"], ["call(*args)", "1 / 0"], ["call(*args)", "raise SystemExit"]]
)
def test_isolated_the_original_runs_once_and_its_outcome_stands(host, shop, logged, body):
    quiet = [line.replace("call(*args)", "with suppress(KeyError): call()") for line in body]
    awaiting = [line.replace("call(", "await call(") for line in body]
    host.write(
        "a.py",
        "from contextlib import suppress\n"
        + wrapping("shop:total", *body, options=ISOLATE)
        + wrapping("shop:fails", *quiet, options=ISOLATE)
        + wrapping("shop:fetch", *awaiting, options=ISOLATE, define=ASYNC),
    )
    assert shop.total(7) == 7
    with pytest.raises(KeyError, match="own"):
        shop.fails()
    assert asyncio.run(shop.fetch(2)) == 0.5
    assert shop.ran == [7, "fails", 2]
    assert plugin(host, "a").errors == 3
    assert "a: shop:fetch of generation 1 raised, and was skipped" in logged[-1]


def test_isolation_does_not_blame_a_wrapper_for_the_originals_error(host, shop):
    host.write("a.py", wrapping("shop:fails", "return call()", options=ISOLATE))
    host.write("b.py", wrapping("shop:fetch", "await call(0)", options=ISOLATE, define=ASYNC))
    with pytest.raises(KeyError):
        shop.fails()
    with pytest.raises(ZeroDivisionError):
        asyncio.run(shop.fetch(1))
    assert (shop.ran, plugin(host, "a").errors, plugin(host, "b").errors) == (["fails", 0], 0, 0)


@pytest.mark.parametrize("pause", ["pass", "await asyncio.sleep(0)"])
def test_an_original_that_was_handed_to_a_task_still_runs_once(host, shop, pause):
    body = ["global task", "task = asyncio.create_task(call())", pause, "1 / 0"]
    host.write(
        "a.py", "import asyncio\n" + wrapping("shop:nap", *body, options=ISOLATE, define=ASYNC)
    )
    assert (asyncio.run(shop.nap()), shop.ran) == ("rested", ["nap"])


def test_an_isolated_wrappers_time_out_is_not_turned_into_a_cancellation(host, shop):
    body = "async with asyncio.timeout(0): await call()"
    host.write(
        "a.py", "import asyncio\n" + wrapping("shop:nap", body, options=ISOLATE, define=ASYNC)
    )
    with pytest.raises(TimeoutError):
        asyncio.run(shop.nap())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (["1 / 0", "yield"], [0, 1, 2, 3]),
        (["[item FOR item in call(4)]", "1 / 0", "yield"], [0, 1, 2, 3]),
        (["FOR item in call(4): yield f'{10 // (2 - item)}'"], ["5", "10", 2, 3]),
        (["FOR item in call(4): yield -item"], [0, -1, -2, -3]),
    ],
)
def test_an_isolated_generator_loses_and_repeats_no_item(host, shop, body, expected):
    plain, awaited = ([line.replace("FOR", word) for line in body] for word in ("for", "async for"))
    host.write("a.py", wrapping("shop:items", *plain, options=ISOLATE))
    host.write("b.py", wrapping("shop:stream", *awaited, options=ISOLATE, define=ASYNC))

    async def collect():
        return [item async for item in shop.stream(4)]

    assert list(shop.items(4)) == asyncio.run(collect()) == expected
    assert shop.ran.count("items") == shop.ran.count("closed") == 1


def test_a_generator_wrappers_errors_are_noted_and_counted_too(host, shop):
    host.write("a.py", wrapping("shop:items", "yield 1 / 0"))
    host.write("b.py", wrapping("shop:stream", "yield 1 / 0", define=ASYNC))

    async def first():
        return await anext(shop.stream(1))

    for name, use in (("a", lambda: list(shop.items(1))), ("b", lambda: asyncio.run(first()))):
        with pytest.raises(ZeroDivisionError) as raised:
            use()
        assert f"plugin {name}, generation 1" in raised.value.__notes__[0]
        assert plugin(host, name).errors == 1


def test_a_generator_under_a_plain_decorator_is_isolated(host, shop):
    shop.listed = functools.wraps(shop.items)(lambda count: shop.items(count))
    host.write("a.py", wrapping("shop:listed", "yield next(call(*args))", "1 / 0", options=ISOLATE))
    assert (list(shop.listed(3)), shop.ran) == ([0, 1, 2], ["items"])


def test_isolation_lets_an_interruption_pass(host, shop):
    host.write("a.py", wrapping("shop:total", "raise KeyboardInterrupt", options=ISOLATE))
    with pytest.raises(KeyboardInterrupt):
        shop.total(1)
    assert shop.ran == []


@pytest.mark.parametrize(
    ("target", "body", "define", "use"),
    [
        ("total", "return shop.total(7)", "def", lambda shop: shop.total(7) == 7),
        ("fetch", "await shop.fetch(2)", "async def", lambda shop: asyncio.run(shop.fetch(2))),
    ],
)
def test_isolated_wrappers_that_call_their_target_by_name(host, shop, target, body, define, use):
    define += " wrapper(call, *args)"
    for name in "bcd":
        source = wrapping(f"shop:{target}", body, options=ISOLATE, define=define)
        host.write(f"{name}.py", "import shop\n" + source)
    assert use(shop)
    assert len(shop.ran) == 1
    assert [plugin(host, name).errors for name in "bcd"] == [1, 1, 1]


def test_a_sound_wrapper_does_not_take_the_place_of_one_that_recurses(host, shop):
    host.write("a.py", wrapping("shop:total", "return call(*args) + 1", options=ISOLATE))
    host.write("b.py", "import shop\n" + wrapping("shop:total", "shop.total(7)", options=ISOLATE))
    assert shop.total(7) == 8
    assert shop.ran == [7]
    assert [plugin(host, name).errors for name in "ab"] == [0, 1]
