"""Runs a target on the main thread, with the default host live before its first line."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Coroutine, Iterator
from types import TracebackType
from typing import Any, NoReturn, TypeVar

import click

from hotplug.api import default
from hotplug.api.host import Host
from hotplug.base import exceptions, log, paths, reports
from hotplug.base.errors import HotplugError, UsageError
from hotplug.cli import options
from hotplug.cli.main import fail
from hotplug.cli.runner.serving_again import Invocation
from hotplug.cli.runner.targets import Main, RunTarget
from hotplug.loading import tracebacks
from hotplug.rescue.crash import CrashService

T = TypeVar("T")


class TargetRunner:
    """A target with its arguments, and the host that is set up for it."""

    def __init__(self, words: tuple[str, ...], flags: dict[str, Any]) -> None:
        module = flags.pop("module")
        if module is None and not words:
            raise click.UsageError(f"give a target: {options.TARGET}")
        self.target = RunTarget(words[0]) if module is None else RunTarget(module, is_module=True)
        self.arguments = list(words[module is None :])
        log.to_stderr()
        self._invocation = Invocation(options.given(flags))
        with self._invocation.in_its_folder():
            self.host: Host = default.configure(**self._invocation.flags)
        log.verbose = self.host.settings.verbose
        if self.host.settings.name is None:
            self.host.settings = self.host.settings._replace(name=self.target.text)
        if self.host.settings.patch:
            from hotplug.extensions.inplace import recording

            recorder = recording.recorder_for(self.host.settings)
            self.target = self.target._replace(compiler=recorder.compile_script)

    def load(self) -> Main:
        """Import the target, without running it. An error in its own code passes."""
        return self._reporting(lambda: self.target.load(self.host.settings.app_dir, self.arguments))

    def import_only(self) -> Main | None:
        """Import the target's module, whatever is in it. A script is not run as `__main__`.

        Return the function that the target names, if it names one.
        """
        app_dir = self.host.settings.app_dir
        return self._reporting(lambda: _import(self.target, app_dir, self.arguments))

    def _reporting(self, load: Callable[[], T]) -> T:
        _hide_our_frames()
        try:
            return load()
        except HotplugError as error:
            if reports.places_of(error) and not log.verbose:
                raise
            fail(error)

    def start(self) -> None:
        try:
            default.start()
        except HotplugError as error:
            fail(error)

    def run(self, before_first_line: Callable[[], object] = lambda: None) -> NoReturn:
        sys.argv[:] = [self.target.text, *self.arguments]
        self._invocation.repeat_for(self.target, self.host.settings.name)  # An import may do it.
        is_adopting = bool(self.host.settings.adopt)
        entry = self._reporting(self._load_for_adoption) if is_adopting else self.load()
        self._invocation.repeat_for(self.target, self.host.settings.name)  # It has its own names.

        def begin() -> Any:
            self.start()
            before_first_line()
            return entry()

        if inspect.iscoroutinefunction(entry):
            sys.exit(self._run_async(begin))
        with self._holding_on_error():
            result = begin()
        sys.exit(self._run_async(lambda: result) if inspect.iscoroutine(result) else result)

    @contextlib.contextmanager
    def _holding_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if engine := self.host._engine:
                engine.service(CrashService).hold_if_asked(error)
            raise

    def _load_for_adoption(self) -> Main:
        from hotplug.extensions.adopt.early_start import before_first_call

        def start() -> None:
            if not self.host.is_running:  # The program may have started it itself.
                self.start()

        with before_first_call(self.host.settings.adopt or "", start):
            return self.target.load(self.host.settings.app_dir, self.arguments)

    def _run_async(self, begin: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        import asyncio

        with asyncio.Runner() as runner:
            self.host.use_loop(runner.get_loop())
            try:
                with self._holding_on_error():
                    return runner.run(begin())
            finally:
                self.host.finish()  # Do this now, while async clean-ups still have their loop.


def _import(target: RunTarget, app_dir: str, arguments: list[str]) -> Main | None:
    module, colon, attribute = target.text.partition(":")
    main, place = sys.modules["__main__"], os.path.join(app_dir, *module.split("."))
    is_module = os.path.isfile(f"{place}.py") or os.path.isfile(f"{place}/__init__.py")
    if target.is_module or (is_module and not colon and not module.endswith(".py")):
        with contextlib.suppress(UsageError):  # A module with nothing to run is fine here.
            RunTarget(module, is_module=True).load(app_dir, arguments)
        if sys.modules.get(module) is sys.modules["__main__"] is not main:
            del sys.modules[module]
        importlib.import_module(module)
        return None
    try:
        entry = target.load(app_dir, arguments)
    except UsageError:
        if not (colon and hasattr(sys.modules.get(module), attribute)):
            raise
        return None  # The target exists but cannot be run. It may be an ASGI application.
    if (script := sys.modules["__main__"]) is not main:
        script.__name__ = os.path.basename(script.__file__ or "").partition(".")[0]
        sys.modules.setdefault(script.__name__, script)
        entry()
        return None
    return entry


def _hide_our_frames() -> None:
    """Print an uncaught exception as Python would have, had it run the program itself."""
    tracebacks.install()
    previous = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        seen = [error]
        for each in seen:
            frames = _user_frames(exceptions.traceback_of(each), is_uncaught=each is error)
            BaseException.with_traceback(each, frames)
            for earlier in (exceptions.cause_of(each), exceptions.context_of(each)):
                if earlier is not None and id(earlier) not in map(id, seen):
                    seen.append(earlier)
        previous(kind, error, exceptions.traceback_of(error))

    if not log.verbose:
        sys.excepthook = show


def _user_frames(frames: TracebackType | None, is_uncaught: bool) -> TracebackType | None:
    """An uncaught error has also passed through the script that started hotplug."""
    chain = []
    while frames:
        chain.append(frames)
        frames = frames.tb_next
    ours = [paths.is_machinery(link.tb_frame.f_code.co_filename) for link in chain]
    for index in reversed(
        range(ours.index(True) if is_uncaught and True in ours else 0, len(chain))
    ):
        link = chain[index]
        if not ours[index]:
            frames = TracebackType(frames, link.tb_frame, link.tb_lasti, link.tb_lineno)
    return frames
