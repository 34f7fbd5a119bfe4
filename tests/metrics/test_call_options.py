"""The options `pure`, `timeout` and `concurrent` of a hook point."""

import asyncio

import pytest

from hotplug import UsageError

from support.common import declare_greet, plugin
from support.plugins import impl


def awaiting(*lines, options=""):
    body = "".join(f"\n    {line}" for line in lines)
    return impl(f"async def fetch():{body}", options) + "import asyncio, probe\n"


def declare_fetch(host, **options):
    @host.hookpoint(**options)
    async def fetch():
        return "body"

    return lambda: asyncio.run(asyncio.wait_for(fetch(), 20))


HANGS = awaiting("try: await asyncio.Event().wait()", "finally: probe.note('ended')")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"timeout": bad}, "seconds above 0") for bad in (0, -1, "5", True, float("nan"))),
        ({"pure": "no"}, "True or False"),
        ({"concurrent": True}, "async def"),
    ],
)
def test_a_bad_option_is_refused(host, options, message):
    with pytest.raises(UsageError, match=message):
        declare_greet(host, **options)


def test_an_async_implementation_is_cancelled_and_skipped(host, probe, logged):
    fetch = declare_fetch(host, timeout=0.05)
    host.write("a.py", HANGS)
    host.write("b.py", awaiting("return 'b'"))
    assert (fetch(), probe.seen, plugin(host, "a").errors) == (["b"], ["ended"], 1)
    assert "a.py:4 in fetch" in logged[-1]
    assert "TimeoutError: fetch was cancelled after its timeout of 0.05 s" in logged[-1]


def test_the_timeout_reaches_the_caller_if_errors_pass(host, probe):
    fetch = declare_fetch(host, timeout=0.05, firstresult=True)
    host.write("a.py", HANGS)
    with pytest.raises(TimeoutError, match="cancelled after") as caught:
        fetch()
    assert "a.py:4" in caught.value.__notes__[0]
    host.write("a.py", awaiting("raise TimeoutError('its own')"))
    with pytest.raises(TimeoutError, match="its own"):
        fetch()


@pytest.mark.parametrize("wrapped", [False, True])
def test_concurrent_implementations_overlap_and_keep_their_order(host, probe, wrapped):
    fetch = declare_fetch(host, concurrent=True)
    probe.event = asyncio.Event()
    host.write("a.py", awaiting("await probe.event.wait()", "return 'a'"))
    host.write("b.py", awaiting("raise KeyError"))
    host.write("c.py", awaiting("probe.event.set()", "return 'c'"))
    host.write("d.py", impl("def fetch(): return 'd'"))
    if wrapped:
        host.write("w.py", impl("def fetch(): return (yield)", "wrapper=True"))
    assert (fetch(), plugin(host, "b").errors) == (["a", "c", "d"], 1)


def test_a_first_result_cancels_the_later_implementations(host, probe):
    fetch = declare_fetch(host, concurrent=True, firstresult=True)
    host.write("a.py", awaiting("await asyncio.sleep(0.01)", "return 'a'"))
    host.write("b.py", awaiting("return 'b'"))
    host.write("c.py", HANGS)
    assert (fetch(), probe.seen) == ("a", ["ended"])
    for name in "abc":
        host.write(f"{name}.py", awaiting("pass"))
    assert fetch() == "body"


def test_an_error_that_passes_cancels_the_rest(host, probe):
    fetch = declare_fetch(host, concurrent=True, errors="raise")
    host.write("a.py", awaiting("raise KeyError"))
    host.write("b.py", HANGS)
    with pytest.raises(KeyError):
        fetch()
    assert probe.seen == ["ended"]


def test_each_concurrent_implementation_has_the_timeout(host, probe):
    fetch = declare_fetch(host, concurrent=True, timeout=0.05)
    host.write("a.py", HANGS)
    host.write("b.py", awaiting("return 'b'"))
    assert fetch() == ["b"]
