"""A hook call with three arguments, beside pluggy and a plain loop over the same functions."""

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


def hand_written(functions: list):
    """What a program with no plugin system would write."""

    def point(a, b, c):
        results = []
        for function in functions:
            result = function(a, b, c)
            if result is not None:
                results.append(result)
        return results

    return point


def measure(plain: int, wrappers: int, metrics: bool = False) -> list[float]:
    """The seconds that one call takes with hotplug, with pluggy, and with the loop."""

    def point(a, b, c): ...

    with tempfile.TemporaryDirectory() as folder:
        sources = [PLAIN] * plain + [WRAPPER] * wrappers
        for number, source in enumerate(sources):
            Path(folder, f"p{number}.py").write_text(source)
        with hotplug.Host(folder, group=None, watch=False, metrics=metrics) as host:
            manager, specs = pluggy.PluginManager("hotplug"), types.ModuleType("specs")
            specs.point = pluggy.HookspecMarker("hotplug")(point)
            manager.add_hookspecs(specs)
            modules = [sys.modules[f"hotplug_plugins.p{n}"] for n in range(len(sources))]
            for module in modules:
                manager.register(module)
            calls = {
                "ours": host.hookpoint(point),
                "theirs": manager.hook.point,
                "loop": hand_written([module.point for module in modules[:plain]]),
            }
            assert all(call(a=1, b=2, c=3) == [1] * plain for call in calls.values())
            return best_of([f"{name}(a=1, b=2, c=3)" for name in calls], calls)


def compare(plain: int, wrappers: int, target: float) -> None:
    ours, theirs, loop = measure(plain, wrappers)
    what = f"hook call, {plain} implementation{'s' * (plain > 1)}"
    what += f" and {wrappers} wrappers" * bool(wrappers)
    ratio, peer = theirs / ours, f"pluggy {duration(theirs)}"
    goal = f"{target:g}" if target else ""
    report(what, duration(ours), peer, f"{ratio:.1f} times faster", goal, ratio >= target)
    if not wrappers:
        ratio, peer = ours / loop, f"a hand-written loop {duration(loop)}"
        report(what, duration(ours), peer, f"{ratio:.2f} times", "1.1 times", ratio <= 1.1)


if __name__ == "__main__":
    for plain, target in {1: 8, 2: 0, 3: 0, 5: 6, 10: 0, 20: 5.5, 40: 0, 100: 0}.items():
        compare(plain, 0, target)
    compare(3, 3, 3.5)
