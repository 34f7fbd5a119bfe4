"""Replays the changes between successive releases of rich, and counts those that apply in place.

One process imports all of a release. Each file that the next release changes is then saved in turn.
pip fetches the releases.
"""

import contextlib
import importlib
import itertools
import json
import logging
import subprocess
import sys
import tempfile
import types
from collections import Counter
from pathlib import Path

import hotplug

from harness import report

RELEASES = [
    "13.6.0",
    "13.7.0",
    "13.7.1",
    "13.8.0",
    "13.8.1",
    "13.9.0",
    "13.9.1",
    "13.9.2",
    "13.9.3",
    "13.9.4",
    "14.0.0",
]


def codes(code: types.CodeType) -> set[types.CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return {code}.union(*map(codes, inner))


def is_as_compiled(module: types.ModuleType) -> bool:
    """Whether each function and method has the very code that the file on disk compiles to."""
    path = module.__file__
    fresh = codes(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True))
    owners = [module, *(each for each in vars(module).values() if isinstance(each, type))]
    values = (value for owner in owners for value in vars(owner).values())
    live = (value.__code__ for value in values if isinstance(value, types.FunctionType))
    return all(code in fresh for code in live if code.co_filename == path)


def replay(old: Path, new: Path) -> dict[str, str]:
    """Return for each changed file "patched", or the reason for its refusal."""
    logging.disable()
    sys.path.insert(0, str(old))
    modules, outcomes = {}, {}
    with hotplug.Host(old / "plugins", patch=[old], watch=False, group=None) as host:
        for path in sorted(old.glob("rich/[!_]*.py")) + sorted(old.glob("rich/_[!_]*.py")):
            with contextlib.suppress(ImportError):  # Some are only for Windows.
                modules[path] = importlib.import_module(f"rich.{path.stem}")
        for path, module in modules.items():
            successor = new / "rich" / path.name
            if successor.exists() and (data := successor.read_bytes()) != path.read_bytes():
                path.write_bytes(data)
                host.sync()
                (problem,) = (p.problem for p in host.status().patches if p.file == str(path))
                assert problem or is_as_compiled(module), path
                outcomes[path.name] = problem.message if problem else "patched"
    return outcomes


def main() -> None:
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name, release).resolve() for release in RELEASES]
        for folder in folders:
            install = ["pip", "install", "-q", "--no-deps", "--no-compile", "--target", folder]
            command = [sys.executable, "-m", *install, f"rich=={folder.name}"]
            subprocess.run(command, check=True, capture_output=True)
        for pair in itertools.pairwise(folders):
            found = json.loads(subprocess.check_output([sys.executable, __file__, *pair]))
            outcomes.update(found.values())
    applied, total = outcomes["patched"], outcomes.total()
    what = f"rich {RELEASES[0]} to {RELEASES[-1]}, file by file"
    report(what, f"{applied} applied", f"{total} changed", f"{applied / total:.0%}", "", True)
    for why, count in outcomes.most_common() if "-v" in sys.argv else ():
        print(count, why, file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(replay(Path(sys.argv[1]), Path(sys.argv[2]))))
    else:
        main()
