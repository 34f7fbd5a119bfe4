"""On random plugin sets, a call with errors="raise" does exactly what pluggy's does."""

import asyncio
import sys
import tempfile
import types
import warnings
from pathlib import Path

import pluggy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from hotplug.testing import TemporaryHost

PLAIN = ["return ({me}, {args})", "return None", "return 0", "raise KeyError({me})", "raise STOP"]
NEW_STYLE = [
    "return (yield)",
    "return [{me}, {args} (yield)]",
    "yield",
    "yield; raise KeyError({me})",
    "raise KeyError({me}); yield",
    "return; yield",
    "try: return (yield)\n    except KeyError as e: return ('caught', {me}, e.args)",
    "try: return (yield)\n    finally: note(({me}, 'left'))",
]
OLD_STYLE = [
    "yield",
    "note(repr((yield).exception))",
    "(yield).force_result({me})",
    "(yield).force_exception(KeyError({me}))",
    "yield; raise KeyError({me})",
    "return; yield",
    "yield; yield",
]
STYLES = {"": PLAIN, "wrapper=True,": NEW_STYLE, "hookwrapper=True,": OLD_STYLE}
PASSES_DEFAULTED = Version(pluggy.__version__) >= Version("1.7")
"""Earlier pluggy never passes an argument that has a default. hotplug always does."""


@st.composite
def implementations(draw, bodies=None):
    style = draw(st.sampled_from(["", "", *STYLES])) if bodies is None else ""
    order = draw(st.sampled_from(["", "", "tryfirst=True", "trylast=True", "tryfirst=1,trylast=1"]))
    names = draw(st.lists(st.sampled_from("abc"), unique=True))
    defaulted = PASSES_DEFAULTED and draw(st.booleans())
    parameters = ", ".join(f"{name}=None" if defaulted else name for name in names)
    body = draw(st.sampled_from(bodies or STYLES[style]))
    return style + order, parameters, body.replace("{args}", "".join(f"{n}," for n in names))


def source(name, impls):
    lines = ["from hotplug import hookimpl", "from probe import note", "STOP = StopIteration(1)"]
    for index, (options, parameters, body) in enumerate(impls):
        me = repr(f"{name}.{index}")
        lines += [f"@hookimpl(specname='point', {options})", f"def f{index}({parameters}):"]
        lines += [f"    note({me})", "    " + body.replace("{me}", me)]
    return "\n".join(lines)


def outcome(call, probe):
    del probe.seen[:]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = call()
        except Exception as error:
            result = type(error), error.args
        return result, list(probe.seen), [warning.category for warning in warned]


def compare(plugins, firstresult, probe):
    def point(a, b, c): ...

    async def awaited(a, b, c): ...

    with tempfile.TemporaryDirectory() as folder:
        host = TemporaryHost(Path(folder))
        names = [f"p{number:02}" for number in range(len(plugins))]
        for name, impls in zip(names, plugins, strict=True):
            host.write(f"{name}.py", source(name, impls))
        declare = host.hookpoint(firstresult=firstresult, errors="raise", name="point")
        ours = declare(point)
        with host:
            theirs = pluggy.PluginManager("hotplug")
            specs = types.ModuleType("specs")
            specs.point = pluggy.HookspecMarker("hotplug")(point, firstresult=firstresult)
            theirs.add_hookspecs(specs)
            for name in reversed(names):
                theirs.register(sys.modules[f"hotplug_plugins.{name}"])
            expected = outcome(lambda: theirs.hook.point(a=1, b=2, c=3), probe)
            assert outcome(lambda: ours(1, 2, c=3), probe) == expected
            if expected[0] != (StopIteration, (1,)):  # which no coroutine can raise
                declare(awaited)
                assert outcome(lambda: asyncio.run(ours(1, 2, c=3)), probe) == expected


@pytest.mark.long
@pytest.mark.parametrize("firstresult", [False, True])
@settings(max_examples=250)
@given(plugins=st.lists(st.lists(implementations(), max_size=3), max_size=5))
def test_results_order_and_errors_equal_pluggys(probe, plugins, firstresult):
    compare(plugins, firstresult, probe)


def test_a_second_yield_does_too(probe):
    """Not in the random sets: it leaves the wrappers outside it to the garbage collector."""
    compare([[("wrapper=True", "", "yield; yield"), ("", "a", PLAIN[1])]], False, probe)


@pytest.mark.parametrize("firstresult", [False, True])
@settings(max_examples=15)
@given(
    many=st.lists(implementations(["return None"] * 3 + PLAIN[:1]), min_size=33, max_size=40),
    few=st.lists(implementations(), max_size=3),
    wrappers=st.sampled_from([0, 34]),
)
def test_long_lists_do_too(probe, many, few, wrappers, firstresult):
    compare([many, few, [("wrapper=True", "a", NEW_STYLE[-1])] * wrappers], firstresult, probe)
