"""A host on a folder that a test fills."""

from __future__ import annotations

import os
import shutil
import textwrap
from pathlib import Path
from typing import Any

from hotplug.api.host import Host
from hotplug.host.state.settings import Settings


class TemporaryHost(Host):
    """A host on one folder that ignores entry points, the environment and `pyproject.toml`.

    It does not watch, unless given `watch=True`: changes apply on `sync()`.
    """

    def __init__(self, folder: Path, **settings: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        own = {"plugins": folder, "group": None, "watch": False}
        own["tuning_cache"] = folder / ".tuning.json"
        super().__init__(**Settings()._asdict() | own | settings)
        self.folder = folder

    def write(self, name: str, source: str, *, sync: bool = True) -> Path:
        """Save a file such as "hello.py" or "shop/__init__.py", dedented, and apply it."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        self._apply(sync)
        return path

    def add(self, path: str | os.PathLike[str], *, sync: bool = True) -> Path:
        """Copy in an existing plugin or helper, a file or a package, and apply it."""
        source = Path(path)
        target = self.folder / source.name
        if source.is_dir():
            shutil.copytree(source, target, dirs_exist_ok=True)
        else:
            shutil.copyfile(source, target)
        self._apply(sync)
        return target

    def remove(self, name: str, *, sync: bool = True) -> None:
        """Delete a file or package, and wait until it is unloaded."""
        path = self.folder / name
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        self._apply(sync)

    def _apply(self, sync: bool) -> None:
        if sync and self.is_running:
            self.sync()
