"""What the soak does to the running program: edits, installs, instruments and faults."""

import contextlib
import itertools
import random
import resource
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import sources
from served import PATIENCE, Broken, Served

_FILES = {**sources.STEADY, "_shared": "_shared.py", "wrapper": "wrapper.py"}
_CLIENTS = (
    ["profile", "-d", "1", "-o", "profiles"],
    ["profile", "-d", "1", "--mode", "cpu", "-f", "chrome", "-o", "profiles"],
    ["trace", "program:work", "-d", "1", "--args"],
    ["trace", "answer", "-d", "1", "--lines"],
    ["top", "-d", "1"],
    ["stacks"],
    ["events"],
)
_MEMORY = ["memory", "-d", "1"]
_MEMORY_LEAKS = sys.version_info < (3, 13)
"""There tracemalloc itself leaks each stack that it has seen, which would hide a leak of ours."""
done: Counter[str] = Counter()


class Editor:
    def __init__(self, served: Served, seed: int) -> None:
        self.expected: dict[str, int] = {}
        """The stamps that every process must come to show."""
        self._served, self._random = served, random.Random(seed)
        self._stamps = itertools.count(1)
        self._broken: set[str] = set()
        self._mover = served.plugins / "mover_0.py"
        (served.plugins / "c" / "__init__.py").write_text("from .part import answer, fetch\n")
        self._mover.write_text(sources.source("mover", 0))
        self.expected["mover"] = 0
        for name in _FILES:
            self.edit(name)

    def step(self) -> None:
        name = self._random.choice([*_FILES, "_shared"])
        actions = [self.edit, self._break, self._rename, self._toggle]
        [action] = self._random.choices(actions, [20, 2, 2, 1])
        if self._broken and self._random.random() < 0.4:  # or the helper would seldom reload
            self.mend()
        action(name)
        done[action.__name__.lstrip("_")] += 1

    def mend(self) -> None:
        for name in sorted(self._broken):
            self.edit(name)

    def edit(self, name: str) -> None:
        self.expected[name] = next(self._stamps)
        self._broken.discard(name)
        self._save(_FILES[name], sources.source(name, self.expected[name]))

    def _break(self, name: str) -> None:
        is_plain = name in ("a", "b")
        breakage = self._random.choice([*sources.BREAKAGES, *[sources.MISMATCH] * is_plain])
        self._broken.add(name)
        self._save(_FILES[name], f"{sources.source(name, -next(self._stamps))}\n{breakage}\n")

    def _rename(self, _: str) -> None:
        self._mover = self._mover.rename(
            self._mover.with_stem(f"mover_{self._random.randrange(9)}")
        )

    def _toggle(self, _: str) -> None:
        if self.expected.pop("transient", None):
            (self._served.plugins / "transient.py").unlink()
        else:
            self.expected["transient"] = next(self._stamps)
            self._save("transient.py", sources.source("transient", self.expected["transient"]))

    def _save(self, name: str, text: str) -> None:
        path = self._served.plugins / name
        if self._random.random() < 0.5:
            path.with_name(".saving").write_text(text)
            path.with_name(".saving").replace(path)
            return
        with path.open("w") as file:  # in place, and in two halves
            print(text[: len(text) // 2], end="", file=file, flush=True)
            time.sleep(self._random.choice([0, 0, 0.005]))
            file.write(text[len(text) // 2 :])

    def install(self) -> None:
        """Install, upgrade or remove the package, with uv or pip."""
        served, stamp = self._served, next(self._stamps)
        uv = [Path(sys.executable).with_name("uv"), "--offline", "--no-cache", "--no-config", "pip"]
        if "package" in self.expected and self._random.random() < 0.25:
            command = [*uv, "uninstall", "--python", served.python, "soaked"]
            del self.expected["package"]
        else:
            pip = [served.python, "-m", "pip", "--isolated", "install"]
            tool = self._random.choice([pip, [*uv, "install", "--python", served.python]])
            command = [*tool, "--no-index", "--upgrade", sources.wheel(served.folder, stamp)]
            self.expected["package"] = stamp
        subprocess.run(command, check=True, capture_output=True)
        done["install"] += 1


def visit(served: Served, chance: random.Random, must_succeed: bool, is_measured: bool) -> None:
    """Run one client, and perhaps kill it halfway."""
    command = chance.choice(_CLIENTS if is_measured and _MEMORY_LEAKS else [*_CLIENTS, _MEMORY])
    client = served.popen("-m", "hotplug", *command, output=subprocess.PIPE)
    is_doomed = chance.random() < 0.5
    try:
        _, errors = client.communicate(timeout=chance.uniform(0.4, 1.6) if is_doomed else PATIENCE)
    except subprocess.TimeoutExpired:
        client.kill()
        client.communicate()
        done["killed client"] += 1
        if not is_doomed:
            raise Broken(f"hotplug {command[0]} hung") from None
        return
    done["client"] += 1
    is_too_soon = "is attached: " in errors  # a killed client's instrument is still detaching
    if "Traceback" in errors or (must_succeed and client.returncode and not is_too_soon):
        raise Broken(f"hotplug {' '.join(command)} failed: {errors}")


@contextlib.contextmanager
def _limited(served: Served, limit: int, value: int):
    usual = resource.getrlimit(limit)
    for pid in served.latest:
        resource.prlimit(pid, limit, (value, usual[1]))
    try:
        yield
    finally:
        for pid in served.latest:
            resource.prlimit(pid, limit, usual)


def full_disk(served: Served):
    """Every write to a file fails."""
    return _limited(served, resource.RLIMIT_FSIZE, 0)


def no_descriptors(served: Served):
    return _limited(served, resource.RLIMIT_NOFILE, 3)


@contextlib.contextmanager
def unreadable_folder(served: Served):
    served.plugins.chmod(0o300)
    try:
        yield
    finally:
        served.plugins.chmod(0o755)


@contextlib.contextmanager
def closed_stderr(served: Served):
    """For good, so it comes late."""
    served.hears_stderr = False
    yield
