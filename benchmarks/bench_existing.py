"""What `around` and `adopt` add to a call, beside a plain decorator and stock pluggy."""

import functools
import sys
import tempfile
import types
from pathlib import Path

import pluggy

import hotplug

from harness import best_of, duration, report

TARGETS = (
    "def bare(a, b, c): return a\ndef decorated(a, b, c): return a\ndef wrapped(a, b, c): return a"
)
PASS_THROUGH = """\
import hotplug

@hotplug.around("bench_targets:wrapped")
def wrapper(call, *args, **kwargs):
    return call(*args, **kwargs)
"""
IMPL = "import pluggy\n@pluggy.HookimplMarker({!r})\ndef value(a, b, c): return a\n"


def module_of(name: str, source: str) -> types.ModuleType:
    module = types.ModuleType(name)
    exec(source, vars(module))
    return module


def host_on(folder: str, **settings: object) -> hotplug.Host:
    return hotplug.Host(folder, group=None, watch=False, control=False, **settings)


def around() -> None:
    targets = sys.modules["bench_targets"] = module_of("bench_targets", TARGETS)
    original = targets.decorated

    @functools.wraps(original)
    def decorated(*args: object, **kwargs: object) -> object:
        return original(*args, **kwargs)

    names = vars(targets) | {"decorated": decorated}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "plain.py").write_text(PASS_THROUGH)
        with host_on(folder) as host:
            assert host.status().plugin("plain").wraps
            for how, arguments in (("position", "1, 2, 3"), ("keyword", "a=1, b=2, c=3")):
                calls = [f"{name}({arguments})" for name in ("bare", "decorated", "wrapped")]
                bare, peer, ours = best_of(calls, names, rounds=60)
                ratio = (ours - bare) / (peer - bare)
                report(
                    f"overhead of a pass-through `around`, arguments by {how}",
                    duration(ours - bare),
                    f"a plain decorator: {duration(peer - bare)}",
                    f"{ratio:.2f} times",
                    "at most 3 times",
                    ratio <= 3,
                )


def manager_of(project: str, plugins: int) -> pluggy.PluginManager:
    manager = pluggy.PluginManager(project)
    spec = IMPL.format(project).replace("Hookimpl", "Hookspec")
    manager.add_hookspecs(module_of("specs", spec))
    for number in range(plugins):
        manager.register(module_of(f"own{number}", IMPL.format(project)))
    return manager


def adopted(own: int, hot: int) -> None:
    project = f"adopted_{own}_{hot}"
    names = {"stock": manager_of("stock", own + hot), "ours": manager_of(project, own)}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(hot):
            Path(folder, f"hot{number}.py").write_text(IMPL.format(project))
        with host_on(folder, adopt=project):
            calls = [f"{name}.hook.value(a=1, b=2, c=3)" for name in names]
            assert [eval(call, names.copy()) for call in calls] == [[1] * (own + hot)] * 2
            peer, ours = best_of(calls, dict(names), rounds=300)
    report(
        f"call of an adopted hook with {own} of the program's plugins and {hot} hot",
        duration(ours),
        f"stock pluggy: {duration(peer)}",
        f"{ours / peer:.2f} times",
        "at most 1.1 times",
        ours / peer <= 1.1,
    )


if __name__ == "__main__":
    around()
    for own, hot in ((1, 0), (0, 1), (3, 2), (15, 5)):
        adopted(own, hot)
