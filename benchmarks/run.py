"""Runs each `bench_NAME.py` in a process of its own: all of them, or those that are named."""

import subprocess
import sys
from pathlib import Path

from harness import machine


def main() -> int:
    scripts = {p.stem.removeprefix("bench_"): p for p in Path(__file__).parent.glob("bench_*.py")}
    names = sys.argv[1:] or sorted(scripts)
    if unknown := [name for name in names if name not in scripts]:
        print(f"no benchmark {unknown[0]!r}; there are: {' '.join(sorted(scripts))}")
        return 2
    print(f"{machine()}\n")
    print(
        "| what | hotplug | beside it | figure | target | |\n|---|---|---|---|---|---|", flush=True
    )
    codes = [subprocess.run([sys.executable, scripts[name]]).returncode for name in names]
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
