"""What `--metrics` adds to a call, and how long the health checks take."""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_calls import measure

import hotplug

from harness import best_of, duration, median_time, plugin_source, report


def calls(plugins: int) -> None:
    """Each host is timed beside pluggy, so pluggy's time shows how the machine's speed drifted."""
    plain, peer_before, _ = measure(plugins, 0)
    counted, peer, _ = measure(plugins, 0, metrics=True)
    what = f"hook call with `--metrics`, {plugins} implementation{'s' * (plugins > 1)}"
    added = (counted - plain * peer / peer_before) / plugins
    figure = f"{duration(added)} more for each"
    report(what, duration(counted), f"without {duration(plain)}", figure, "150 ns", added <= 150e-9)
    figure = f"{peer / counted:.1f} times faster"
    report(what, duration(counted), f"pluggy {duration(peer)}", figure, "3", peer / counted >= 3)


def command(name: str) -> float:
    line = [sys.executable, "-m", "hotplug", name]
    return median_time(lambda: subprocess.run(line, check=True, stdout=subprocess.DEVNULL), 1)


def health(folder: str) -> None:
    for number in range(100):
        Path(folder, f"p{number}.py").write_text(plugin_source(number))
    with hotplug.Host(folder, group=None, metrics=True) as host:

        @host.hookpoint
        def value(): ...

        assert len(value()) == 100 and host.health().ok
        ours, status = best_of(["host.health()", "host.status()"], {"host": host}, rounds=10)
        what, peer = "`host.health()`, 100 plugins", f"`host.status()` {duration(status)}"
        report(what, duration(ours), peer, f"{ours / status:.2f} times", "1 ms", ours < 1e-3)
        rounds = [(command("health"), command("status")) for _ in range(11)]
        ours, status = map(statistics.median, zip(*rounds, strict=True))
        what, peer = "`hotplug health`, 100 plugins", f"`hotplug status` {duration(status)}"
        report(what, duration(ours), peer, f"{ours / status:.2f} times", "1", ours <= status)


def health_in_trouble(folder: str) -> None:
    """Every plugin raises, and then every plugin is stale too. Each problem has to be worded."""

    def time_it(what: str) -> None:
        checks = ["host.health()", "host.health(ready=True)"]
        ours, ready = best_of(checks, {"host": host}, rounds=10)
        what, peer = f"`host.health()`, {what}", f"with `ready=True` {duration(ready)}"
        report(what, duration(ours), peer, "", "1 ms", ours < 1e-3)

    logging.getLogger("hotplug").addHandler(logging.NullHandler())
    paths = [Path(folder, f"p{number}.py") for number in range(100)]
    for path in paths:
        path.write_text(plugin_source(0).replace("return 0", "return 1 / 0"))
    with hotplug.Host(folder, group=None, metrics=True, watch=False) as host:

        @host.hookpoint
        def value(): ...

        for _ in range(100):
            value()
        assert len(host.health().problems) == 100
        time_it("100 plugins that raise")
        for path in paths:
            path.write_text("def broken(:")
        host.sync()
        assert len(host.health().problems) == 200
        time_it("100 plugins that raise and are stale")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as runtime, tempfile.TemporaryDirectory() as folder:
        os.environ["HOTPLUG_RUNTIME_DIR"] = runtime
        for count in (1, 5, 20, 100):
            calls(count)
        health(folder)
        health_in_trouble(folder)
