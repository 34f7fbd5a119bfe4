"""What `record` runs beside the program: one attachment here, and one in each worker."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.cli import output
from hotplug.cli.main import fail
from hotplug.cli.remote import ProcessInfo
from hotplug.cli.remote_instrument import Attached
from hotplug.cli.runner.target_runner import TargetRunner
from hotplug.cli.views import profile_report
from hotplug.cli.views.profile_report import OutputOptions
from hotplug.concurrency import locks, threads
from hotplug.control import client
from hotplug.host.shutdown import exit_handlers
from hotplug.instruments.attachment import Attachment

_POLL_INTERVAL = 0.05
"""How often the runtime folder is scanned for new workers."""
_WRITE_TIMEOUT = 60.0


class Recording:
    """Runs a program under an instrument, and writes the results when the process ends."""

    def __init__(self, runner: TargetRunner, wanted: OutputOptions) -> None:
        self._runner, self._host = runner, runner.host
        self._wanted, self._pid = wanted, os.getpid()
        self._attachment: Attachment | None = None
        self._options = {"duration": math.inf} | wanted.options
        self._ending = locks.Flag()
        self._finishing = locks.native_lock()
        self._workers: Attached | None = None
        self._follower: threading.Thread | None = None

    def run(self) -> None:
        try:
            self._runner.run(self._begin)
        except KeyboardInterrupt:
            # Finish now and not at exit. An `exec` at exit, as in any import, would make Python
            # forget to end the process by SIGINT.
            self._finish()
            raise

    def _begin(self) -> None:
        """Attach the instrument. This runs just before the program's first line."""
        first = {"load": True} if self._wanted.instrument == "torch" else {}
        self._options = first | self._options
        try:
            self._attachment = self._host.attach(self._wanted.instrument, **self._options)
        except HotplugError as error:
            fail(error)
        if self._host.settings.control and self._host.settings.workers:
            self._follower = threads.spawn("recorder", self._follow_workers)
        exit_handlers.register(self._finish, _WRITE_TIMEOUT)

    def _finish(self) -> None:
        """Write the results, however the process ends. A failure does not alter the exit code."""
        is_ours = os.getpid() == self._pid
        if not (self._attachment and is_ours and self._finishing.acquire(blocking=False)):
            return
        self._ending.set()
        try:
            results = {("", self._pid): self._attachment.detach()}
            console = output.console(stderr=True)
            for item in self._attachment.take():
                profile_report.show_value(console, item, None)
            profile_report.deliver(self._wanted, results | self._results_of_workers(), stderr=True)
        except HotplugError as error:
            output.note(error)

    def _follow_workers(self) -> None:
        assert self._attachment is not None
        name, seen = self._wanted.instrument, {self._pid}
        with Attached(client.Program([]), name, self._options) as self._workers:
            while not self._ending.is_set() and self._attachment.is_attached:
                for worker in self._own_processes():
                    if worker.pid not in seen:
                        seen.add(worker.pid)
                        self._workers.add(worker)
                self._workers.items(_POLL_INTERVAL)
            self._workers.end()
            while not self._workers.is_over:
                self._workers.items(_POLL_INTERVAL)

    def _own_processes(self) -> list[ProcessInfo]:
        with contextlib.suppress(HotplugError, OSError):
            for program in client.programs():
                if any(worker.pid == self._pid for worker in program.workers):
                    return program.workers
        return []

    def _results_of_workers(self) -> dict[tuple[str, int], Any]:
        if self._follower:
            self._follower.join(_WRITE_TIMEOUT / 2)
        if self._workers is None:
            return {}
        for worker, error in list(self._workers.failures.items()):
            output.note(f"pid {worker.pid} is not in the record: {error}")
        return {("", w.pid): each.result for w, each in self._workers.outcomes.items()}
