"""What a trial adds to a call, and its verdicts on simulated calls. The share is always 10%."""

import math
import random
import statistics
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path

import pluggy
from bench_calls import PLAIN

import hotplug
from hotplug.base.reports import Place
from hotplug.rollout.trial import Trial

from harness import best_of, duration, report

SHARE = 0.1
Behaviour = Callable[[random.Random, int], tuple[float, bool]]
"""For the number of a call, it gives the seconds that it takes and whether it raises."""


def cost(plugins: int, pure: bool) -> None:
    """Three hosts have the same plugins. In the last, one of them is on trial."""
    calls = {}
    with tempfile.TemporaryDirectory() as root:
        hosts = []
        for name, settings in {"off": None, "idle": SHARE, "trying": SHARE}.items():
            (folder := Path(root, name)).mkdir()
            for number in range(plugins):
                (folder / f"p{number}.py").write_text(PLAIN)
            host = hotplug.Host(
                folder, group=None, watch=False, canary=settings, auto_promote=False
            )
            hosts.append(host.start())

            def point(a, b, c): ...

            calls[name] = host.hookpoint(pure=pure)(point)
        manager, specs = pluggy.PluginManager("hotplug"), types.ModuleType("specs")
        specs.point = pluggy.HookspecMarker("hotplug")(point)
        manager.add_hookspecs(specs)
        for number in range(plugins):
            manager.register(sys.modules[f"hotplug_plugins.p{number}"])
        calls["theirs"] = manager.hook.point
        (folder / "p0.py").write_text(PLAIN + "# edited\n")
        host.reload()
        assert all(call(a=1, b=2, c=3) == [1] * plugins for call in calls.values())
        off, idle, trying, theirs = best_of(
            [f"{name}(a=1, b=2, c=3)" for name in calls], calls, rounds=60
        )
        assert host.status().plugin("p0").trial["calls"] > 1000
        for host in hosts:
            host.stop()
    what = f"{'pure ' * pure}hook call, {plugins} implementation{'s' * (plugins > 1)}"
    without = f"trials off {duration(off)}"
    if not pure:
        figure = f"{idle / off:.2f} times"
        report(f"{what}, between trials", duration(idle), without, figure, "1", idle < off * 1.05)
    what, ours, added = f"{what}, during a trial", duration(trying), trying - off
    report(what, ours, without, f"{duration(added)} more", "1 µs", added <= 1e-6)
    figure = f"{theirs / trying:.1f} times faster"
    report(what, ours, f"pluggy {duration(theirs)}", figure, "1", trying < theirs)


class SimulatedPlugin:
    name = "a"


class SimulatedWorker:
    """A real trial, whose meters are given made-up calls."""

    def __init__(self, settings) -> None:
        self.verdict, self.plugins, self.failed = None, [SimulatedPlugin()], 0
        self.trial = Trial(self, settings, wake=lambda: None)
        self.compared = self.trial.comparison(self.plugins[0], "point")
        self.compared.has_serving_code = True
        self.compared.place = Place("a.py", 1, "point")

    def decide(self, verdict) -> None:
        self.verdict = self.verdict or verdict

    def call(self, is_candidate: bool, seconds: float, raises: bool) -> None:
        meter = self.compared.candidate if is_candidate else self.compared.serving
        meter.add(int(seconds * 1e9))
        if raises:
            self.failed += is_candidate
            try:
                raise KeyError("country")
            except KeyError:
                meter.count_error()


def simulate(seed: int, serving: Behaviour, candidate: Behaviour) -> tuple[bool, int, int]:
    """Run a trial in two workers. Return whether it rejected, its calls, and its failed calls."""
    chance, settings = random.Random(seed), hotplug.Host(canary=SHARE).settings
    workers = [SimulatedWorker(settings) for _ in range(2)]
    for number in range(sys.maxsize):
        worker, is_candidate = chance.choice(workers), chance.random() < SHARE
        worker.call(is_candidate, *(candidate if is_candidate else serving)(chance, number))
        if worker.verdict:
            break
    calls = sum(each.compared.candidate.calls for each in workers)
    return worker.verdict != "promoted", calls, sum(each.failed for each in workers)


def behaviour(
    errors: float = 0, slowdown: float = 1, outage: range = range(0), wait: float = 0
) -> Behaviour:
    """Calls take about 2 ms, and one in 20 over twice that. `wait` is the mean wait for a core."""

    def call(chance: random.Random, number: int) -> tuple[float, bool]:
        seconds = chance.lognormvariate(math.log(0.002), 0.5) * slowdown
        seconds += chance.expovariate(1 / wait) if wait else 0
        return seconds, number in outage or chance.random() < errors

    return call


def rejects(
    what: str, candidate: Behaviour, counted: str, limit: int, trials: int = 500, wait: float = 0
) -> None:
    outcomes = [simulate(seed, behaviour(wait=wait), candidate) for seed in range(trials)]
    rejected = sum(outcome[0] for outcome in outcomes)
    counts = [outcome[1 if counted == "calls" else 2] for outcome in outcomes]
    figure = f"after {statistics.median(counts):g} {counted}, at most {max(counts)}"
    is_met = not limit or (rejected == trials and max(counts) <= limit)
    ours = f"{rejected:,} of {trials:,} rejected"
    report(f"simulated save that {what}", ours, "", figure, str(limit or ""), is_met)


def forgives(what: str, both: Behaviour, trials: int) -> None:
    rejected = sum(simulate(seed, both, both)[0] for seed in range(trials))
    ours, figure = f"{rejected} of {trials:,} rejected", f"{rejected / trials:.2%}"
    report(f"simulated save that {what}", ours, "", figure, "0.5%", rejected < trials / 200)


if __name__ == "__main__":
    for count, is_pure in ((1, False), (1, True), (5, False), (20, False)):
        cost(count, is_pure)
    rejects("raises on 30% of calls", behaviour(errors=0.3), "failed calls", 10)
    rejects("is 10 times slower", behaviour(slowdown=10), "calls", 50)
    busy = behaviour(slowdown=10, wait=0.02)
    rejects("is so on an overloaded machine", busy, "calls", 50, 200, wait=0.02)
    for rate in (0.05, 0.02, 0.01):
        rejects(f"raises on {rate:.0%} of calls", behaviour(errors=rate), "failed calls", 0, 200)
    forgives("is as flaky as the serving code (5%)", behaviour(errors=0.05), 1000)
    forgives("meets an outage with the serving code", behaviour(outage=range(500, 800)), 1000)
    forgives("is good", behaviour(), 200)
    forgives("is good, on an overloaded machine", behaviour(wait=0.02), 200)
