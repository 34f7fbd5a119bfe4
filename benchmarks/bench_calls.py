"""A hook call with three arguments, beside pluggy calling the very same functions."""

import sys
import tempfile
import types
from pathlib import Path

import pluggy

import hotplug

from harness import best_of, duration, report

PLAIN = "from hotplug import hookimpl\n@hookimpl\ndef point(a, b, c):\n    return a\n"
WRAPPER = PLAIN.replace("@hookimpl", "@hookimpl(wrapper=True)").replace(
    "return a", "return (yield)"
)


def measure(plain: int, wrappers: int, target: float) -> None:
    def point(a, b, c): ...

    with tempfile.TemporaryDirectory() as folder:
        sources = [PLAIN] * plain + [WRAPPER] * wrappers
        for number, source in enumerate(sources):
            Path(folder, f"p{number}.py").write_text(source)
        with hotplug.Host(folder, group=None, watch=False) as host:
            manager, specs = pluggy.PluginManager("hotplug"), types.ModuleType("specs")
            specs.point = pluggy.HookspecMarker("hotplug")(point)
            manager.add_hookspecs(specs)
            for number in range(len(sources)):
                manager.register(sys.modules[f"hotplug_plugins.p{number}"])
            names = {"ours": host.hookpoint(point), "theirs": manager.hook.point}
            assert names["ours"](1, 2, 3) == names["theirs"](a=1, b=2, c=3) == [1] * plain
            ours, theirs = best_of(["ours(a=1, b=2, c=3)", "theirs(a=1, b=2, c=3)"], names)
    what = f"hook call, {plain} implementation{'s' * (plain > 1)}"
    what += f" and {wrappers} wrappers" * bool(wrappers)
    ratio = theirs / ours
    peer = f"pluggy {duration(theirs)}"
    report(what, duration(ours), peer, f"{ratio:.1f} times faster", f"{target:g}", ratio >= target)


if __name__ == "__main__":
    for case in ((1, 0, 8), (5, 0, 6), (20, 0, 5.5), (3, 3, 2)):
        measure(*case)
