"""What hotplug adds to a fork, and how that grows with plugins and workers."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import duration, plugin_source, report

PROGRAM = """
import json, os, signal, sys, time, warnings
warnings.simplefilter("ignore", DeprecationWarning)
has_host, forks, stay = json.loads(sys.argv[1])
if has_host:
    import hotplug
    @hotplug.hookpoint
    def value(): ...
    hotplug.start("plugins")
    time.sleep(1)
times, children, (ready, say) = [], [], os.pipe()
for _ in range(forks):
    began = time.perf_counter()
    if (pid := os.fork()) == 0:
        os.write(say, b".")
        time.sleep(600)
    os.read(ready, 1)
    times.append(time.perf_counter() - began)
    children.append(pid)
    while children and (not stay or len(times) == forks):
        os.kill(children[-1], signal.SIGTERM)
        os.waitpid(children.pop(), 0)
print(json.dumps(times))
"""


def fork_time(plugins: int | None, forks: int = 60, stay: bool = False) -> float:
    """The median seconds from `os.fork` to the child's first line. `None` means no hotplug."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "plugins").mkdir()
        for number in range(plugins or 0):
            (folder / f"plugins/p{number}.py").write_text(plugin_source(number))
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, json.dumps([plugins is not None, forks, stay])],
            cwd=folder,
            env=os.environ | {"HOTPLUG_RUNTIME_DIR": f"{folder}/run"},
            stdout=subprocess.PIPE,
            check=True,
        )
    return float(statistics.median(json.loads(done.stdout)))


def main() -> None:
    bare, hundred = fork_time(None), fork_time(100)
    more = hundred - bare
    beside = f"without hotplug: {duration(bare)}"
    what = "a fork with 100 plugins"
    report(what, duration(hundred), beside, f"{duration(more)} more", "5 ms more", more <= 0.005)
    thousand = fork_time(1000, forks=20)
    ratio, beside = thousand / hundred, f"with 100: {duration(hundred)}"
    what = "a fork with 1,000 plugins"
    report(what, duration(thousand), beside, f"{ratio:.1f} times", "10 times", ratio <= 10)
    few, many = fork_time(1, forks=10, stay=True), fork_time(1, forks=100, stay=True)
    ratio, beside = many / few, f"among 10: {duration(few)}"
    what = "a fork among 100 workers"
    report(what, duration(many), beside, f"{ratio:.1f} times", "1.5 times", ratio <= 1.5)


if __name__ == "__main__":
    main()
