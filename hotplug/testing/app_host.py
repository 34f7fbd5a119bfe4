"""The default host as a test has it: on an empty folder, and strict about its plugins' problems."""

from __future__ import annotations

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import pytest

from hotplug.api import default
from hotplug.base.errors import Problem, UsageError
from hotplug.configuration.secret import Secret
from hotplug.hooks.declare import hookpoint
from hotplug.hooks.dispatch import failures, lapsing
from hotplug.sources.files import listing
from hotplug.testing import toml_text, unused
from hotplug.testing.problems import ProblemLog
from hotplug.testing.temporary_host import TemporaryHost

_ADVICE = "If the test means this to happen, put it inside `with hotplug_app.expect_problems():`."


class AppHost(TemporaryHost):
    """What the fixture `hotplug_app` gives: a host that answers the program's own hook points."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.hookpoint = hookpoint
        self._problems = ProblemLog(self)
        self._configured: set[str] = set()

    def add(self, path: str | os.PathLike[str], *, sync: bool = True) -> Path:
        """Copy in a plugin, a helper, a data file or a folder, or all of a plugins folder."""
        __tracebackhide__ = True
        if not _is_plugins_folder(Path(path)):
            return super().add(path, sync=sync)
        for entry in Path(path).iterdir():
            if not listing.is_left_over(entry.name):
                super().add(entry, sync=False)
        self._apply(sync)
        return self.folder

    def configure(self, name: str, /, **values: object) -> Path:
        """Replace a plugin's `NAME.toml` with these values, and apply it.

        A `hotplug.Secret("text")` is saved in a file of its own, to which the TOML refers.
        """
        __tracebackhide__ = True
        if "/" in name or name.endswith((".py", ".toml")):
            raise UsageError(f"configure takes a plugin's name, as in {Path(name).stem!r}")
        self._configured.add(name)
        return self.write(f"{name}.toml", toml_text.document(values, self._save_secret))

    @contextlib.contextmanager
    def expect_problems(self) -> Iterator[list[Problem]]:
        """Let plugins fail inside a block. Once it has ended, the list has their problems."""
        __tracebackhide__ = True
        self._check()
        with self._problems.expecting() as found:
            yield found

    def sync(self) -> None:
        __tracebackhide__ = True
        super().sync()
        self._check()

    def _apply(self, sync: bool) -> None:
        if sync:
            self.start().sync()  # The program may have stopped it, at the end of a lifespan.

    def _check(self, is_final: bool = False) -> None:
        __tracebackhide__ = True
        if found := self._problems.take_unexpected(is_final):
            reports = "".join(f"hotplug: {report}\n" for report in found)
            pytest.fail(reports + _ADVICE, pytrace=False)

    def _warn_of_unused(self) -> None:
        __tracebackhide__ = True
        for text in unused.warnings_of(self, self._configured):
            warnings.warn(pytest.PytestWarning(f"hotplug: {text}"), stacklevel=1)

    def _save_secret(self, secret: Secret) -> object:
        data = f"{secret.reveal()}\n".encode()
        path = self.folder / ".secrets" / hashlib.sha256(data).hexdigest()[:16]
        path.parent.mkdir(0o700, exist_ok=True)
        path.write_bytes(data)
        return {"file": path}


def _is_plugins_folder(path: Path) -> bool:
    """It has source, and is neither a package nor a helper, so as a subfolder it does nothing."""
    has_source = any(path.glob("*.py")) or any(path.glob("*/__init__.py"))
    return has_source and not (path.name.startswith("_") or (path / "__init__.py").exists())


@contextlib.contextmanager
def as_default_host(folder: Path) -> Iterator[AppHost]:
    """Turn the default host into an `AppHost` for a block.

    It stays the same object, because the program may have kept what `hotplug.start()` returned.
    """
    __tracebackhide__ = True
    with default.taken_over() as original, hookpoint.registry.history.forgetting():
        kind, state = type(original), vars(original).copy()
        subscribers = original._event_log.subscribers
        original.__class__ = AppHost
        host = cast(AppHost, original)
        AppHost.__init__(host, folder)
        host._event_log.subscribers = subscribers
        problems = host._problems
        failures.skip_listeners.append(problems.on_skip)
        try:
            yield host.start()
            host._check(is_final=True)
        finally:
            failures.skip_listeners.remove(problems.on_skip)
            lapsing.lapse(hookpoint.registry, 0)  # A test client may never close its replies.
            host.stop()
            original.__class__, original.__dict__ = kind, state
