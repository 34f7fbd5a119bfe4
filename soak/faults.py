"""The faults under which some rounds run. Each is a context manager."""

import contextlib
import os
import resource
import signal
import threading
from pathlib import Path

import sources
from served import Served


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


@contextlib.contextmanager
def _with_file(path: Path, text: str):
    path.write_text(text)
    try:
        yield
    finally:
        path.unlink()


@contextlib.contextmanager
def _repeating(action, seconds: float):
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            action()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def full_disk(served: Served):
    """Every write to a file fails."""
    return _limited(served, resource.RLIMIT_FSIZE, 0)


def no_descriptors(served: Served):
    return _limited(served, resource.RLIMIT_NOFILE, 3)


def no_threads(served: Served):
    """The program looks for this file, since no limit on threads holds for root."""
    return _with_file(served.folder / "no-threads", "")


def hung_load(served: Served):
    return _with_file(served.plugins / "hung.py", sources.HUNG)


def blocking_del(served: Served):
    """The plugin retires as the fault ends, so it blocks while the files are mended."""
    return _with_file(served.plugins / "blocking.py", sources.BLOCKING_DEL)


def reloads_on_sighup(served: Served):
    return _repeating(lambda: os.kill(served.process.pid, signal.SIGHUP), 0.1)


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


PASSING = (
    no_descriptors,
    unreadable_folder,
    full_disk,
    no_threads,
    hung_load,
    blocking_del,
    reloads_on_sighup,
)
STOPPING_COMMANDS = (no_descriptors, no_threads)
"""Under these a command may fail, but it must still say why, and end."""
