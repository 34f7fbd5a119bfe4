"""Starting with many plugins, reloading many times, and importing. Each in a fresh process."""

import importlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from harness import duration, plugin_source, report


def start_hotplug(folder: str) -> float:
    from hotplug import Host

    began = time.perf_counter()
    host = Host(folder)
    value = host.hookpoint(name="value")(lambda: None)
    with host:
        took = time.perf_counter() - began
        assert len(value()) == len(os.listdir(folder))
    return took


def start_pluggy(folder: str) -> float:
    import pluggy

    from hotplug import hookimpl  # noqa: F401 - the plugins import it, which is not pluggy's cost

    class Specs:
        @pluggy.HookspecMarker("hotplug")
        def value(self): ...

    sys.dont_write_bytecode = True
    sys.path.insert(0, folder)
    began = time.perf_counter()
    manager = pluggy.PluginManager("hotplug")
    manager.add_hookspecs(Specs)
    for name in sorted(os.listdir(folder)):
        manager.register(importlib.import_module(name[:-3]))
    return time.perf_counter() - began


def reload_often(folder: str) -> tuple[float, int, int]:
    """How much resident memory, threads and descriptors grow over 10,000 reloads."""
    import hotplug

    def usage() -> tuple[int, int, int]:
        time.sleep(0.2)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return (
            pages * os.sysconf("SC_PAGE_SIZE"),
            threading.active_count(),
            len(os.listdir("/dev/fd")),
        )

    with hotplug.Host(folder) as host:
        value = host.hookpoint(name="value")(lambda: None)
        for number in range(10_001):
            Path(folder, "a.py").write_text(plugin_source(number) + "HELD = b'x' * 100_000\n")
            while value() != [number]:
                time.sleep(50e-6)
            if number == 0:
                before = usage()
        memory, threads, descriptors = (b - a for a, b in zip(before, usage(), strict=True))
    return memory / 1e6, threads, descriptors


def fresh(call: str) -> object:
    code = f"import bench_scale; print(bench_scale.{call})"
    here = Path(__file__).parent
    return eval(subprocess.check_output([sys.executable, "-c", code], cwd=here))


def import_time(statement: str) -> float:
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    cached = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    return float(subprocess.check_output([sys.executable, "-c", code], env=cached))


def main() -> None:
    with tempfile.TemporaryDirectory() as some, tempfile.TemporaryDirectory() as many:
        for folder, count in ((some, 1_000), (many, 10_000)):
            for number in range(count):
                Path(folder, f"p{number}.py").write_text(plugin_source(number))
        import_time("import hotplug.api.host")  # leaves compiled files, as an install does
        calls = [f"start_hotplug({some!r})", f"start_pluggy({some!r})", f"start_hotplug({many!r})"]
        ours, theirs, big = map(min, zip(*([*map(fresh, calls)] for _ in range(9)), strict=True))
    peer, ratio = f"import and pluggy {duration(theirs)}", ours / theirs
    report(
        "start, 1,000 plugins",
        duration(ours),
        peer,
        f"{ratio:.2f} times",
        "at most 1.5",
        ratio <= 1.5,
    )
    peer, ratio = f"1,000 plugins {duration(ours)}", big / ours
    report(
        "start, 10,000 plugins",
        duration(big),
        peer,
        f"{ratio:.1f} times",
        "at most 12",
        ratio <= 12,
    )

    using = "from hotplug import hookimpl, hookpoint"  # a bare import puts off nearly all its work
    statements = using, f"{using}; hookpoint(name='a')(lambda: None)", "import pluggy"
    times = [list(map(import_time, statements)) for _ in range(15)]
    ours, declared, theirs = map(min, zip(*times, strict=True))
    peer, ratio = f"pluggy {duration(theirs)}", ours / theirs
    report("import", duration(ours), peer, f"{ratio:.2f} times", "at most 1.5", ratio <= 1.5)
    figure = f"{declared / theirs:.2f} times"
    report("import, and a first hook point", duration(declared), peer, figure, "", True)

    with tempfile.TemporaryDirectory() as folder:
        memory, threads, descriptors = fresh(f"reload_often({folder!r})")
    figure = f"{memory:+.1f} MB, {threads:+} threads, {descriptors:+} descriptors"
    met = memory < 5 and threads <= 0 and descriptors <= 0
    report("10,000 reloads of 100 kB", "", "", figure, "under 5 MB, 0, 0", met)


if __name__ == "__main__":
    main()
