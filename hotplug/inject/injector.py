"""Makes another process run a script: `python -m hotplug.inject.injector PID SCRIPT TICKET`.

It is a process of its own, in its own session, because a debugger that dies in the middle of a
call takes its target along. It ends once the ticket is gone.

Python runs a queued script when its main thread next runs Python code, and a thread that sleeps or
waits may not do so for hours. Such a thread is made to run the script where it waits, just as it
would run a callback from a C library.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import signal
import sys
import time
from collections.abc import Callable

from hotplug.base.errors import HotplugError
from hotplug.inject import checks
from hotplug.inject.process import Mapping, Process

_ASLEEP_FOR = 0.25
_POLL_EVERY = 0.01
_C_LIBRARY = re.compile(r"libc\.so\.6|libc-[\d.]+\.so|ld-musl-x86_64\.so\.1")
_PYTHON_SYMBOLS = (
    "Py_IsInitialized",
    "Py_AddPendingCall",
    "PyRun_SimpleString",
    "PyGILState_Check",
    "PyGILState_Ensure",
    "PyGILState_Release",
    "_PyRuntime",
)
_REMOTE_EXEC = "import sys; sys.remote_exec(int(sys.argv[1]), sys.argv[2])"
_RUN_FILE = """
try:
    with open({path!a}, "rb") as file:
        source = file.read()
except OSError:
    source = b""
exec(compile(source, "<hotplug attach>", "exec", dont_inherit=True))
"""


class _Caller:
    """Runs the script by calling the interpreter's C functions on its main thread."""

    def __init__(self, process: Process, script: str) -> None:
        self._pid = process.pid
        # `PyRun_SimpleString` runs in `__main__`, where no name may be bound.
        self._code = f"exec({_RUN_FILE.format(path=script)!a}, {{}})\0".encode()
        libc = next((m for m in process.mappings() if _C_LIBRARY.fullmatch(m.name)), None)
        symbols = _addresses(process.python(), _PYTHON_SYMBOLS) | _addresses(libc, ("mmap",))
        self._at = {name: addresses.start for name, addresses in symbols.items()}
        self._runtime = symbols["_PyRuntime"]
        """This is the interpreter's own state, which has the GIL in it."""

    def queue(self) -> None:
        """Have the script run soon. Wherever the thread stops, these calls need no `malloc`."""
        from hotplug.inject import stopped_thread

        with stopped_thread.stop(self._pid) as thread:
            if not ctypes.c_int(thread.call(self._at["Py_IsInitialized"])).value:
                raise HotplugError(f"Python is not running in process {self._pid}; try again")
            thread.write(code := self._map(thread.call), self._code)
            thread.call(self._at["Py_AddPendingCall"], self._at["PyRun_SimpleString"], code)

    def run_where_it_waits(self, stack: int, instruction: int) -> bool:
        """Run the script now, if the thread is still at this place and has released the GIL."""
        from hotplug.inject import stopped_thread

        with stopped_thread.stop(self._pid) as thread:
            registers = thread.registers
            if (registers.rsp, registers.rip) != (stack, instruction):
                return False
            if registers.rdi in self._runtime:  # This is the system call's first argument.
                return False  # It waits for the GIL. A second wait inside that one would deadlock.
            is_running = ctypes.c_int(thread.call(self._at["Py_IsInitialized"])).value
            if not is_running or ctypes.c_int(thread.call(self._at["PyGILState_Check"])).value:
                return False
            thread.write(code := self._map(thread.call), self._code)
            state = thread.call(self._at["PyGILState_Ensure"])
            thread.call(self._at["PyRun_SimpleString"], code)
            thread.call(self._at["PyGILState_Release"], state)
            return True

    def _map(self, call: Callable[..., int]) -> int:
        """Return new memory for the code. It stays, as a queued call may come at any time."""
        access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        address = call(self._at["mmap"], 0, len(self._code), access, kind, -1, 0)
        if ctypes.c_long(address).value == -1:
            raise HotplugError(f"process {self._pid} has no memory to spare")
        return address


def _addresses(file: Mapping | None, names: tuple[str, ...]) -> dict[str, range]:
    from elftools.elf.elffile import ELFFile
    from elftools.elf.hash import GNUHashSection

    if file is None or file.is_replaced:
        raise HotplugError(
            f"{file.name if file else 'the C library'} is not on disk as the process has it, so "
            "its functions cannot be found; start the program again, with `hotplug serve`"
        )
    with open(file.path, "rb") as stream:
        elf = ELFFile(stream)
        table = elf.get_section_by_name(".gnu.hash")
        if not isinstance(table, GNUHashSection) or elf["e_machine"] != "EM_X86_64":
            raise HotplugError(f"{file.path} is not built for x86-64 with a table of its symbols")
        base = file.start - next(elf.iter_segments("PT_LOAD"))["p_vaddr"]
        symbols = {name: table.get_symbol(name) for name in names}
    if missing := [name for name, symbol in symbols.items() if symbol is None]:
        raise HotplugError(f"{file.path} does not export {missing[0]}, which attach needs")
    return {
        name: range(base + symbol["st_value"], base + symbol["st_value"] + symbol["st_size"])
        for name, symbol in symbols.items()
        if symbol
    }


def _waiting_place(process: Process) -> tuple[int, int, str] | None:
    """Return the stack and instruction of a main thread in a system call, and its wake-ups."""
    number, *rest = process.read("syscall").split()
    if not number.isdigit():
        return None
    return int(rest[-2], 16), int(rest[-1], 16), process.status()["voluntary_ctxt_switches"]


def _remote_exec(process: Process, script: str) -> bool:
    """Queue the script in Python's own way, and return False if it has to be done by ptrace."""
    if not checks.has_remote_exec(process, checks.check(process)):
        return False
    try:  # It needs the same minor version at both ends.
        process.run_its_python(_REMOTE_EXEC, str(process.pid), script)
    except HotplugError as error:
        if "PermissionError" in str(error):
            raise PermissionError from None
        if "main thread" in str(error) and checks.can_call_functions():
            return False  # It finds none in a child that another thread has forked.
        raise HotplugError(f"sys.remote_exec cannot reach process {process.pid}: {error}") from None
    return True


def inject(process: Process, script: str, ticket: str) -> None:
    caller = None
    if not _remote_exec(process, script):
        (caller := _Caller(process, script)).queue()
    place, since, parent = None, time.monotonic(), os.getppid()
    while checks.can_call_functions() and os.path.exists(ticket) and os.getppid() == parent:
        if (now := _waiting_place(process)) != place:
            place, since = now, time.monotonic()
        elif place and time.monotonic() > since + _ASLEEP_FOR:
            caller = caller or _Caller(process, script)
            if caller.run_where_it_waits(*place[:2]):
                return
            since = time.monotonic()
        time.sleep(_POLL_EVERY)


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    process = Process(int(sys.argv[1]))
    try:
        inject(process, *sys.argv[2:])
    except PermissionError:
        sys.exit(str(checks.forbidden(process.pid)))
    except (HotplugError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
