"""Saves, breaks, renames and installs the program's files, and knows what must come to serve."""

import itertools
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import sources
from checker import FOLLOWERS
from served import Served

done: Counter[str] = Counter()
"""How often the soak has done each thing."""


class Editor:
    """The only writer of the files that answers come from."""

    def __init__(self, served: Served, seed: int) -> None:
        self.expected = {"mover": 0}
        """The stamps that every process must come to show."""
        self._served, self._random = served, random.Random(seed)
        self._stamps = itertools.count(1)
        self._broken: set[str] = set()
        for path in sources.FILES.values():
            (served.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (served.plugins / "c" / "__init__.py").write_text("from .part import answer, fetch\n")
        for name in FOLLOWERS:
            (served.plugins / f"{name}.py").write_text(sources.FOLLOWER.format(name=name))
        self._mover = served.plugins / "mover_0.py"
        self._mover.write_text(sources.source("mover", 0))
        for name in sources.FILES:
            self.edit(name)

    @property
    def has_bad_files(self) -> bool:
        return bool(self._broken)

    def step(self) -> None:
        name = self._random.choice([*sources.FILES, *["_shared"] * 10])
        actions = [self.edit, self.break_load, self.break_calls, self._rename, self._toggle]
        [action] = self._random.choices(actions, [30, 2, 1, 1, 1])
        if self._broken and self._random.random() < 0.4:  # or the helper would seldom reload
            self.mend()
        action(name)

    def mend(self) -> None:
        for name in sorted(self._broken):
            self.edit(name)

    def edit(self, name: str) -> None:
        self.expected[name] = next(self._stamps)
        self._broken.discard(name)
        self._save(sources.FILES[name], sources.source(name, self.expected[name]))
        done[f"edit of {name}" if name in ("config", "data", "secret", "patched") else "edit"] += 1

    def break_load(self, name: str) -> None:
        if name in sources.BREAKAGES:
            self._save_bad(name, sources.BREAKAGES[name])
            done["broken save"] += 1

    def break_calls(self, _: str = "") -> None:
        self._save_bad(self._random.choice(sources.STEADY), sources.WRONG)
        done["wrong save"] += 1

    def _save_bad(self, name: str, endings: tuple[str, ...]) -> None:
        self._broken.add(name)
        text = f"{sources.source(name, -next(self._stamps))}\n{self._random.choice(endings)}\n"
        self._save(sources.FILES[name], text)

    def _rename(self, _: str) -> None:
        self._mover = self._mover.rename(
            self._mover.with_stem(f"mover_{self._random.randrange(9)}")
        )
        done["rename"] += 1

    def _toggle(self, _: str) -> None:
        if self.expected.pop("transient", None):
            (self._served.plugins / "transient.py").unlink()
        else:
            stamp = self.expected["transient"] = next(self._stamps)
            self._save("plugins/transient.py", sources.source("transient", stamp))

    def _save(self, name: str, text: str) -> None:
        path = self._served.folder / name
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
