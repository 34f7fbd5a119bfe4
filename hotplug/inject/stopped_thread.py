"""Calls C functions on the main thread of another process, through ptrace on x86-64 Linux.

gdb can do this too, but before version 14 it cannot restore the registers of a CPU that has AMX,
and the process then crashes. It also stops every thread while it reads symbols.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator
from typing import Any

_CONT, _DETACH = 7, 17
_GET_REGISTERS, _SET_REGISTERS, _SEIZE, _INTERRUPT = 0x4204, 0x4205, 0x4206, 0x4207
_GENERAL, _FLOATING, _EXTENDED = 1, 2, 0x202
_EXTENDED_BYTES = 1 << 16
_NO_SYSTEM_CALL = _ALL_BITS = 2**64 - 1
_DIRECTION_FLAG = 1 << 10
_BELOW_RED_ZONE = 1024
_ARGUMENTS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
_NAMES = """r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss
fs_base gs_base ds es fs gs"""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
_libc.ptrace.restype = ctypes.c_long


class Registers(ctypes.Structure):
    """Linux's `user_regs_struct`."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in _NAMES.split())


class StoppedThread:
    """A thread that `stop` has interrupted. Its methods raise `OSError` if the process ends."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.held_signals: list[int] = []
        """These came meanwhile. Sent again afterwards, they interrupt what they were meant to."""
        self.registers = Registers()
        """They are as they were at the moment of the stop."""

    def call(self, function: int, *arguments: int) -> int:
        """Call a function, and put every register back. Returns the function's result."""
        registers = Registers.from_buffer_copy(self.registers)
        for name, value in zip(_ARGUMENTS, arguments, strict=False):
            setattr(registers, name, value & _ALL_BITS)
        registers.rip, registers.rax, registers.orig_rax = function, 0, _NO_SYSTEM_CALL
        registers.eflags &= ~_DIRECTION_FLAG
        registers.rsp = (registers.rsp - _BELOW_RED_ZONE) // 16 * 16 - 8
        self.write(registers.rsp, bytes(8))  # The function returns to address 0, and so stops.
        kind, vectors = self._vector_registers()
        self._transfer(_SET_REGISTERS, kind, vectors)  # If this fails, nothing has changed yet.
        self._transfer(_SET_REGISTERS, _GENERAL, registers)
        try:
            self._run_until_fault()
            self._transfer(_GET_REGISTERS, _GENERAL, registers)
        finally:
            self._transfer(_SET_REGISTERS, _GENERAL, self.registers)
            self._transfer(_SET_REGISTERS, kind, vectors)
        if registers.rip:
            raise OSError(f"a call in the process has failed at address {registers.rip:#x}")
        return int(registers.rax)

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self._pid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, address)

    def interrupt(self) -> None:
        _ptrace(_INTERRUPT, self._pid)
        while number := self._wait():
            self.held_signals.append(number)
            _ptrace(_INTERRUPT, self._pid)
            _ptrace(_CONT, self._pid)
        self._transfer(_GET_REGISTERS, _GENERAL, self.registers)

    def _run_until_fault(self) -> None:
        while True:
            _ptrace(_CONT, self._pid)
            if (number := self._wait()) in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL):
                return
            if number:
                self.held_signals.append(number)

    def _wait(self) -> int:
        """Wait until the thread stops. Returns the signal that was about to reach it, or 0."""
        _, status = os.waitpid(self._pid, 0)
        if not os.WIFSTOPPED(status):
            raise ProcessLookupError
        return 0 if status >> 16 else os.WSTOPSIG(status)

    def _vector_registers(self) -> tuple[int, Any]:
        """Read the vector and floating-point registers, whose size depends on the CPU."""
        buffer, kind = ctypes.create_string_buffer(_EXTENDED_BYTES), _EXTENDED
        try:
            size = self._transfer(_GET_REGISTERS, kind, buffer)
        except OSError:  # The CPU has no XSAVE.
            size = self._transfer(_GET_REGISTERS, kind := _FLOATING, buffer)
        return kind, (ctypes.c_char * size).from_buffer_copy(buffer)

    def _transfer(self, request: int, kind: int, buffer: Any) -> int:
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), ctypes.sizeof(buffer))
        _ptrace(request, self._pid, kind, ctypes.addressof(vector))
        return int(vector[1])


@contextlib.contextmanager
def stop(pid: int) -> Iterator[StoppedThread]:
    """Stop a process's main thread for the block. Its other threads go on."""
    thread = StoppedThread(pid)
    _ptrace(_SEIZE, pid)
    try:
        thread.interrupt()
        yield thread
    finally:
        _ptrace(_DETACH, pid)
        for number in thread.held_signals:
            os.kill(pid, number)


def _ptrace(request: int, pid: int, address: int = 0, data: int = 0) -> None:
    if _libc.ptrace(request, pid, address, data) == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
