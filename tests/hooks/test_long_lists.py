"""Hook points with so many implementations that their call is a loop."""

import pytest

from support.common import plugin

COUNT = 40


def many(definition, options=""):
    """A plugin with `COUNT` implementations of `point`, each with its number in place of `$`."""
    mark = f"@hookimpl(specname='point', {options})"
    numbered = (definition.replace("$", str(n)) for n in range(COUNT))
    functions = (f"{mark}\ndef f{99 - n}{text}\n" for n, text in enumerate(numbered))
    return "from hotplug import hookimpl\n" + "".join(functions)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("broken", [0, 17, COUNT - 1])
def test_the_one_that_fails_is_the_one_that_is_blamed(make_host, mixed, broken):
    host = make_host()
    point = host.hookpoint(name="point")(lambda a, b: None)
    host.folder.mkdir(exist_ok=True)
    for n in range(COUNT):
        params = "b" if mixed and n % 2 else "a, b"
        source = f"import hotplug\n@hotplug.hookimpl\ndef point({params}): return {n} / ({n} != b)"
        (host.folder / f"p{n:02}.py").write_text(source)
    with host:
        assert point(None, broken) == [n for n in range(COUNT) if n != broken]
        assert [n for n in range(COUNT) if plugin(host, f"p{n:02}").errors] == [broken]


def test_many_wrappers_round_many_implementations(host):
    point = host.hookpoint(name="point", firstresult=True, errors="isolate")(lambda x: ["body"])
    host.write("plain.py", many("(x): return [-$] if x == $ else None"))
    wrapper = "(x): out = yield; return [$, *out] if $ != 5 else 1 / 0"
    host.write("wrappers.py", many(wrapper, "wrapper=True"))
    numbers = [n for n in range(COUNT) if n != 5]
    assert point(7) == [*numbers, -7]
    assert point(None) == [*numbers, "body"]
    assert plugin(host, "wrappers").errors == 2
