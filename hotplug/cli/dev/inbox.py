"""What the supervisor waits for: signals, and messages from the program's processes."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import tempfile

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Inbox:
    """A named pipe. A signal arrives on it as one byte, which is its number."""

    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="hotplug-dev-")
        self.path = os.path.join(self._folder, "pipe")
        os.mkfifo(self.path, 0o600)
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
        signal.set_wakeup_fd(self._descriptor, warn_on_full_buffer=False)
        # A signal that is ignored, as under nohup, stays so.
        wanted = [each for each in ENDING_SIGNALS if signal.getsignal(each) != signal.SIG_IGN]
        self._handlers = {
            number: signal.signal(number, lambda *_: None) for number in (*wanted, signal.SIGCHLD)
        }

    def take(self, timeout: float | None) -> bytes:
        select.select([self._descriptor], [], [], timeout)
        with contextlib.suppress(BlockingIOError):
            return os.read(self._descriptor, 65536)
        return b""

    def leave(self) -> None:
        """Put the signals back as they were, and let go of the pipe."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        os.close(self._descriptor)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self.leave()
