"""Unix sockets at paths of any length, and who is at the other end.

These are `_socket`'s plain objects. gevent replaces those of `socket` with ones that belong to a
single thread, and `socket` takes several times as long to import.
"""

from __future__ import annotations

import _socket
import contextlib
import errno
import os
import struct
import sys
from collections.abc import Iterator

Socket = _socket.socket
NO_SIGPIPE: int = getattr(_socket, "MSG_NOSIGNAL", 0)
"""A flag for `send`. Without it, a client that has gone would kill a program that obeys SIGPIPE."""
_MAX_PATH_LENGTH = 100


def listen(path: str) -> Socket:
    listener = Socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        with _short(path) as address:
            listener.bind(address)
        os.chmod(path, 0o600)  # This is in time: nobody can connect until `listen`.
        listener.listen(128)
        listener.setblocking(False)
    except BaseException:
        listener.close()
        raise
    return listener


def accept(listener: Socket) -> Socket:
    descriptor, _ = listener._accept()  # type: ignore[attr-defined]
    return Socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, descriptor)


def connect(path: str) -> Socket:
    """Connect without blocking. Raises `BlockingIOError` if the listener's queue is full."""
    connection = Socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connection.setblocking(False)
        with _short(path) as address:
            connection.connect(address)
    except BaseException:
        connection.close()
        raise
    return connection


def hang_up(connection: Socket) -> None:
    """End a connection for both sides, even if a forked child still has a copy of it."""
    with contextlib.suppress(OSError):
        connection.shutdown(_socket.SHUT_RDWR)


def close(connection: Socket) -> None:
    with contextlib.suppress(OSError):  # The program may have closed every descriptor.
        connection.close()


def peer_user(connection: Socket) -> int:
    if sys.platform == "linux":
        credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    else:
        try:
            credentials = connection.getsockopt(0, getattr(_socket, "LOCAL_PEERCRED", 1), 256)
        except OSError as error:
            if error.errno not in (errno.ENOPROTOOPT, errno.EOPNOTSUPP):
                raise
            # This system cannot name the peer, so only the private folder keeps others out.
            return os.geteuid()
    # The uid is the second field of both Linux's `ucred` and BSD's `xucred`.
    user: int = struct.unpack_from("iI", credentials)[1]
    return user


@contextlib.contextmanager
def _short(path: str) -> Iterator[str]:
    """Another name for `path`, which fits in a socket address."""
    folder, name = os.path.split(path)
    if len(os.fsencode(path)) <= _MAX_PATH_LENGTH:
        yield path
    elif os.path.isdir("/proc/self/fd"):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{descriptor}/{name}"
        finally:
            os.close(descriptor)
    else:
        import tempfile

        with tempfile.TemporaryDirectory(dir="/tmp") as near:
            os.symlink(folder, f"{near}/to")
            yield f"{near}/to/{name}"
