"""The command's side of `attach`: writes the script, has it run, and waits for its reply."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.control import discovery
from hotplug.inject import checks, script
from hotplug.inject.process import Process

_POLL_EVERY = 0.01
_IMPORT_TIMEOUT = 30.0
_FOLDER = re.compile(r"attach-(\d+)-\w+")
_SCRIPT = """
import _thread, os, sys, time
try:
    os.unlink({ticket!a})
    if time.time() < {expires}:
        import threading  # The thread that first imports this is taken for the main one.
        start = _thread.start_new_thread
        if monkey := sys.modules.get("gevent.monkey"):
            start = monkey.get_original("_thread", "start_new_thread")
        start(exec, ({rest!a}, {{}}))
except FileNotFoundError:
    pass  # The command has cancelled.
except Exception as error:
    try:
        with open({reply!a}, "w") as file:
            file.write(f"its main thread raised {{error!a}}, which the program has not seen\\0")
    except OSError:
        pass
"""
"""The main thread runs this in the middle of the program, and leaves all else to a new thread.

It must be brief, because an exception from a signal handler cannot reach the program from here.
"""


def attach(pid: int, settings: Mapping[str, Any], timeout: float) -> None:
    """Start a host in a process, which has `timeout` seconds to begin. Raises `HotplugError`."""
    process = Process(pid)
    try:
        checks.check(process)
        injection = _Injection(process, settings, timeout)
        try:
            injection.run()
        finally:
            injection.clear()
    except OSError as error:
        if not process.is_running():
            raise HotplugError(f"process {pid} has ended") from None
        if isinstance(error, PermissionError) and str(error.filename).startswith("/proc/"):
            raise checks.forbidden(pid) from None
        raise HotplugError(f"cannot attach to process {pid}: {error}") from None


class _Injection:
    """One attempt, with its files in the runtime folder.

    Whoever deletes the ticket decides: the script does so to go ahead, and the command to cancel.
    The script also expires, in case the command is killed.
    """

    def __init__(self, process: Process, settings: Mapping[str, Any], timeout: float) -> None:
        self._process, self._timeout = process, timeout
        self._reply_timeout = _IMPORT_TIMEOUT + settings["load_timeout"]
        runtime = discovery.make_folder(None)
        _sweep(runtime)
        self._folder = Path(tempfile.mkdtemp(prefix=f"attach-{process.pid}-", dir=runtime))
        self._script, self._ticket = self._folder / "script.py", self._folder / "ticket"
        self._reply = self._folder / "reply"
        self._is_cancelled = False
        request = {
            "reply": str(self._reply),
            "runtime": runtime,
            "places": {name: _place_of(name) for name in ("hotplug", *script.LIBRARIES)},
            "settings": json.dumps(settings),
        }
        text = _SCRIPT.format(
            ticket=str(self._ticket),
            reply=str(self._reply),
            expires=time.time() + min(timeout, 1e9) + 1,
            rest=f"{Path(script.__file__).read_text(encoding='utf-8')}\nstart_host({request!a})",
        )
        self._script.write_text(text, encoding="ascii")
        self._ticket.touch()

    def run(self) -> None:
        self._wait_for_start()
        pid, deadline = self._process.pid, time.monotonic() + self._reply_timeout
        while not (reply := self._read_reply()).endswith("\0"):
            self._pause()
            if time.monotonic() > deadline:
                raise HotplugError(
                    f"process {pid} has begun to start a host, and has not finished; a plugin may "
                    f"hang in its import: `py-spy dump --pid {pid}` shows where"
                )
        if problem := reply.removesuffix("\0"):
            raise HotplugError(f"process {pid} has not started a host: {problem}")

    def clear(self) -> None:
        if self._cancel():
            self._script.write_text("")  # `sys.remote_exec` complains if the file has gone.
        else:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _wait_for_start(self) -> None:
        pid, deadline = self._process.pid, time.monotonic() + self._timeout
        complaint = self._folder / "complaint"
        with complaint.open("wb") as stderr:
            module = ["-P", "-m", "hotplug.inject.injector"]
            injector = subprocess.Popen(
                [sys.executable, *module, str(pid), self._script, self._ticket],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,
            )
        while self._ticket.exists() and not self._reply.exists():
            self._pause()
            if injector.poll() and self._cancel():
                raise HotplugError(complaint.read_text(errors="replace").strip())
            if time.monotonic() > deadline and self._cancel():
                raise HotplugError(
                    f"the main thread of process {pid} has run no Python in {self._timeout:g} s, "
                    "so nothing was started, and nothing will be; it is in a long C call: try "
                    f"again with a longer --timeout, or look at it with `py-spy dump --pid {pid}`"
                )
        with contextlib.suppress(subprocess.TimeoutExpired):
            injector.wait(1.0)

    def _pause(self) -> None:
        if not self._process.is_running():
            raise ProcessLookupError
        time.sleep(_POLL_EVERY)

    def _cancel(self) -> bool:
        """Return whether the script can no longer go ahead. False if it already has."""
        with contextlib.suppress(FileNotFoundError):
            self._ticket.unlink()
            self._is_cancelled = True
        return self._is_cancelled

    def _read_reply(self) -> str:
        return self._reply.read_text("utf-8", "replace") if self._reply.exists() else ""


def _place_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin):
        raise HotplugError(f"{package} is missing from this environment; install hotplug again")
    return os.path.dirname(os.path.dirname(spec.origin))


def _sweep(runtime: str) -> None:
    """Clear the scripts that were left for processes which have ended since."""
    for folder in filter(None, map(_FOLDER.fullmatch, os.listdir(runtime))):
        if not Process(int(folder[1])).is_running():
            shutil.rmtree(os.path.join(runtime, folder[0]), ignore_errors=True)
