"""What a tuned call costs, and how good and how quick the tuner's choice is."""

import random
import runpy
import statistics
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import pluggy

import hotplug

from harness import ROOT, best_of, duration, report

EXAMPLE = ROOT / "examples" / "matrix"
ROUNDS, BATCH_SECONDS = 21, 0.001
"""The exhaustive run gives every candidate what the tuner gives only to close contenders."""
REPEATS = 5

WINNER = """\
import hotplug

@hotplug.hookimpl
@hotplug.variants(tile=[16])
def first(a, b, *, tile):
    return a
"""


def pluggy_hook():
    class Plugin:
        @pluggy.HookspecMarker("bench")(firstresult=True)
        @pluggy.HookimplMarker("bench")
        def first(self, a, b):
            return a

    manager = pluggy.PluginManager("bench")
    manager.add_hookspecs(Plugin)
    manager.register(Plugin())
    return manager.hook.first


def call_cost(folder: Path) -> None:
    (folder / "winner.py").write_text(WINNER)

    def workload(a, b):
        return len(a), len(b)

    with hotplug.Host(folder, group=None, tuning_cache=folder / ".cache.json") as host:

        @host.hookpoint(firstresult=True, workload=workload)
        def first(a, b):
            time.sleep(0.001)
            return a

        assert host.tune(first, [([1], [2])]).winners[1, 1].strategy == "winner"
        winner = sys.modules[next(n for n in sys.modules if n.endswith(".winner"))].first
        names = {"first": first, "workload": workload, "winner": winner, "peer": pluggy_hook()}
        tuned, parts, peer = best_of(
            ["first(a, b)", "workload(a, b); winner(a, b, tile=16)", "peer(a=a, b=b)"],
            names | {"a": [1], "b": [2]},
            rounds=60,
        )
    share = (tuned - parts) / peer
    what = "a tuned call, beyond the workload function and the winner"
    peers = f"pluggy, one plugin: {duration(peer)}"
    report(what, duration(tuned - parts), peers, f"{share:.2f}x", "at most 0.25x", share <= 0.25)


def all_candidates(reference):
    found = {("default", ()): reference}
    for path in sorted((EXAMPLE / "plugins").glob("*.py")):
        function = runpy.run_path(str(path))["multiply"]
        tiles = getattr(function, "hotplug_variants", {}).get("tile")
        for config in [{"tile": tile} for tile in tiles] if tiles else [{}]:
            found[path.stem, tuple(config.items())] = partial(function, **config)
    return found


def exhaustive(candidates, arguments):
    """Each round's time for every candidate, with none dropped."""
    timers = {
        name: timeit.Timer(partial(function, *arguments), timer=time.thread_time)
        for name, function in candidates.items()
    }
    counts = {name: max(1, int(BATCH_SECONDS / timer.timeit(1))) for name, timer in timers.items()}
    counts = {n: max(1, int(BATCH_SECONDS * c / timers[n].timeit(c))) for n, c in counts.items()}
    return [
        {
            n: timers[n].timeit(counts[n]) / counts[n]
            for n in random.sample(list(timers), len(timers))
        }
        for _ in range(ROUNDS)
    ]


def regret(rounds, chosen) -> float:
    """How much slower the chosen candidate is than the best, compared round by round."""
    return max(statistics.median(r[chosen] / r[other] for r in rounds) for other in rounds[0]) - 1


def choice(folder: Path) -> None:
    app = runpy.run_path(str(EXAMPLE / "app.py"))
    multiply, inputs = app["multiply"], {shape: app["pair"](*shape) for shape in app["SHAPES"]}
    candidates = all_candidates(multiply.__wrapped__)
    rounds, chosen = {shape: [] for shape in inputs}, []
    ours, theirs = [], []
    for repeat in range(REPEATS):
        cache = folder / f"{repeat}.json"
        with hotplug.start(EXAMPLE / "plugins", group=None, tuning_cache=cache) as host:
            began = time.perf_counter()
            chosen += host.tune(multiply, inputs.values()).winners.values()
            ours.append(time.perf_counter() - began)
        began = time.perf_counter()
        for shape, arguments in inputs.items():
            rounds[shape] += exhaustive(candidates, arguments)
        theirs.append(time.perf_counter() - began)
    worst = max(regret(rounds[r.workload], (r.strategy, tuple(r.config.items()))) for r in chosen)
    winners = ", ".join(sorted({record.strategy for record in chosen}))
    what = f"the matrix example: worst of {len(chosen)} choices, over {len(inputs)} shapes"
    report(what, winners, "an exhaustive run", f"{worst:.1%} slower", "within 5%", worst <= 0.05)
    tuner, peer = statistics.median(ours), statistics.median(theirs)
    report(
        "the matrix example: time to tune",
        duration(tuner),
        f"an exhaustive run: {duration(peer)}",
        f"{tuner / peer:.2f}x",
        "at most 0.33x",
        tuner <= peer / 3,
    )


if __name__ == "__main__":
    for benchmark in (call_cost, choice):
        with tempfile.TemporaryDirectory() as temporary:
            benchmark(Path(temporary))
