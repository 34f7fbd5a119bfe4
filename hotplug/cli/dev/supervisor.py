"""Runs the program in a child process, and replaces that when a save needs a restart.

The child is a fork, so it does not import hotplug again. The supervisor never imports the program,
and has no threads. Both stay in one process group, so the program keeps the terminal.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import time
from typing import Any, NoReturn

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.cli import options
from hotplug.cli.dev import process_tree, terminal
from hotplug.cli.dev.inbox import ENDING_SIGNALS, Inbox
from hotplug.cli.main import fail
from hotplug.cli.runner.target_runner import TargetRunner
from hotplug.extensions.inplace import supervision
from hotplug.extensions.inplace.folders import PatchFolders
from hotplug.host.state import settings
from hotplug.workers import supervisor

_STOP_TIMEOUT = 5.0
"""A process that has not ended this long after SIGTERM is killed."""
_HANDLED = 1.0
"""A program that asks for a restart this long after Ctrl-C has dealt with that itself."""
_POLL_PERIOD = 0.1
_STILL = 0.05
"""After a crash, a save must be this old before the program is started on it."""
_BAD_USAGE = 2


class DevSupervisor:
    """One `hotplug dev`, through all the runs of its program."""

    def __init__(self, words: tuple[str, ...], flags: dict[str, Any]) -> None:
        given = options.given({name: value for name, value in flags.items() if name != "module"})
        chosen = settings.resolve(given)
        folders = chosen.patch or tuple(dict.fromkeys([os.getcwd(), chosen.app_dir]))
        self._words, self._flags = words, flags | {"patch": folders}
        self._folders = PatchFolders(settings.resolve(given | {"patch": folders}))
        self._child = 0
        self._code: int | None = None
        """This is the child's exit code, or minus its signal, once it has ended."""
        self._ending: int | None = None
        """This is the signal that has asked the supervisor to end."""
        self._signalled_at = 0.0
        self._wants_restart = False
        self._current_at = 0.0
        """The program has seen every save before this time."""

    def run(self) -> NoReturn:
        log.to_stderr()
        importlib.import_module("hotplug.extensions.inplace.service")  # Each run inherits it.
        process_tree.adopt_orphans()
        supervisor.restarter = os.getpid()
        self._inbox, is_first = Inbox(), True
        while self._ending is None:
            modes = terminal.modes()
            if not self._fork():
                self._serve()
            self._supervise()
            if self._wants_restart or self._code != 0:
                terminal.restore(modes)
            if not self._wants_restart:
                if self._code == 0 or (is_first and self._code == _BAD_USAGE):
                    break
                self._await_save()
            is_first = False
        self._exit()

    def _fork(self) -> bool:
        """Start a run, and return true in the supervisor."""
        self._code, self._wants_restart, self._current_at = None, False, time.time()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
        self._child = os.fork()
        if not self._child:
            self._inbox.leave()
            process_tree.end_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return bool(self._child)

    def _serve(self) -> NoReturn:
        os.environ[supervision.VARIABLE] = self._inbox.path
        if "dev" in sys.orig_argv:  # A program that runs its own line again needs no second `dev`.
            sys.orig_argv[sys.orig_argv.index("dev")] = "serve"
        importlib.invalidate_caches()
        try:
            runner = TargetRunner(self._words, dict(self._flags))
        except HotplugError as error:
            fail(error)
        runner.run()

    def _supervise(self) -> None:
        """Return once the run is over, and none of its processes is left."""
        while self._code is None and not self._wants_restart:
            self._listen(None)
            if self._ending not in (None, signal.SIGINT):
                break
        if self._wants_restart and self._ending is None:
            log.info("restarting")
        known = set() if sys.platform == "linux" else process_tree.descendants()
        self._stop_child()
        process_tree.end_descendants(known, _STOP_TIMEOUT)
        self._listen(0)

    def _stop_child(self) -> None:
        if self._code is None:
            os.kill(self._child, signal.SIGTERM)
        deadline = time.monotonic() + _STOP_TIMEOUT
        while self._code is None and (remaining := deadline - time.monotonic()) > 0:
            self._listen(remaining)
        if self._code is None:
            log.warning(f"the program has not ended {_STOP_TIMEOUT:g} s after SIGTERM; killing it")
            os.kill(self._child, signal.SIGKILL)
            self._code = os.waitstatus_to_exitcode(os.waitpid(self._child, 0)[1])

    def _listen(self, timeout: float | None) -> None:
        for message in self._inbox.take(timeout):
            if message in supervision.RESTART:
                self._wants_restart = True
                self._forget_handled_interrupt()
            elif message in supervision.PATCHED:
                self._current_at = time.time()
            elif message in ENDING_SIGNALS:
                self._ending, self._signalled_at = message, time.monotonic()
                is_for_child = message == signal.SIGINT and self._code is None
                if is_for_child and not terminal.is_in_foreground():
                    os.kill(self._child, signal.SIGINT)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child:
                    self._code = os.waitstatus_to_exitcode(ended[1])

    def _forget_handled_interrupt(self) -> None:
        """A program that has outlived Ctrl-C, as a prompt does, was not being asked to end."""
        is_old = time.monotonic() > self._signalled_at + _HANDLED
        if self._ending == signal.SIGINT and self._code is None and is_old:
            self._ending = None

    def _await_save(self) -> None:
        if self._ending is not None:
            return
        log.error(f"the program {_describe(self._code or 0)}; it starts again at the next save")
        before = self._change_times()
        # A save may have come while the program was failing.
        was_saved = any(self._current_at < each <= time.time() for each in before.values())
        while self._ending is None:
            began = time.monotonic()
            times = self._change_times()
            latest, is_saved = max(times.values(), default=0.0), was_saved or times != before
            if is_saved and abs(time.time() - latest) > _STILL:
                log.info("restarting")
                return
            self._listen(max(_POLL_PERIOD, (time.monotonic() - began) * 10))
        self._code = -self._ending

    def _change_times(self) -> dict[str, float]:
        times = {}
        for path in (*self._folders.files(), "pyproject.toml", *self._words[:1]):
            with contextlib.suppress(OSError):
                if os.path.isfile(path):
                    times[path] = os.stat(path).st_ctime
        return times

    def _exit(self) -> NoReturn:
        """End as the last run did, or by the signal that came while there was none."""
        self._inbox.close()
        code = self._code or 0
        if code < 0:
            with contextlib.suppress(OSError):  # SIGKILL has no handler to set.
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        sys.exit(code)


def _describe(code: int) -> str:
    return f"has exited with {code}" if code > 0 else f"has ended ({signal.strsignal(-code)})"
