"""Guesses which code a frame will run without a call expression that names it.

`sys.monitoring` announces a callee at its CALL event. Properties, operators and functions that C
code calls back have none, so they have to be watched from the start of the frame.
"""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from hotplug.instruments.builtin.trace.frames import is_library
from hotplug.patching.attributes import wrapped_by
from hotplug.patching.layers import original_code

_MAX_REMEMBERED = 2000
_MAX_WRAPPINGS = 8
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_IS_HEAP_TYPE = 1 << 9
_IMPLICIT = frozenset(
    f"__{name}__"
    for name in """getitem setitem delitem contains iter next len bool enter exit aenter aexit aiter
    anext await eq lt hash add sub mul matmul truediv getattr setattr str""".split()  # noqa: SIM905
)


class CalleePredictor:
    """Predicts the code that a frame may run without a CALL event.

    It remembers only code objects, which keep no generation alive.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[CodeType, list[CodeType]]] = {}

    def of(self, frame: FrameType) -> Iterator[CodeType]:
        code = frame.f_code
        if (known := self._known.get(id(code))) is None:
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            known = self._known[id(code)] = code, list(_named_in(frame))
        yield from known[1]
        if code.co_argcount:
            yield from _through_arguments(frame)


def codes_of(callee: object) -> Iterator[CodeType]:
    """Yield a callable's own code, and that of all it wraps.

    Before Python 3.12.3 a decorator's `f(*args)` gives no CALL event, so `f` would be missed.
    """
    for _ in range(_MAX_WRAPPINGS):
        if type(callee) is FunctionType:
            yield callee.__code__
            if (original := original_code(callee)) is not callee.__code__:
                yield original
        if (callee := wrapped_by(callee)) is None:
            break


def _named_in(frame: FrameType) -> Iterator[CodeType]:
    """Yield a frame's lambdas, the functions it passes on, and its module's classes' properties."""
    code, namespace = frame.f_code, frame.f_globals
    yield from (const for const in code.co_consts if type(const) is CodeType)
    for opcode, argument in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        # The argument's low bit marks a global that is called, and so has a CALL event.
        if opcode == _LOAD_GLOBAL and not argument & 1:
            value = namespace.get(code.co_names[argument >> 1])
            if type(value) is FunctionType:
                yield from codes_of(value)
    if not is_library(frame):
        kinds = [value for value in dict.copy(namespace).values() if issubclass(type(value), type)]
        for value in _attributes(kinds, frozenset(code.co_names)):
            if issubclass(type(value), property):
                yield from codes_of(value.fget)


def _through_arguments(frame: FrameType) -> Iterator[CodeType]:
    """Yield the functions that a frame was given, and its arguments' properties and operators."""
    code, values = frame.f_code, frame.f_locals
    given = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    for value in given:
        if type(value) is FunctionType or type(value) is MethodType:
            yield from codes_of(value)
    for value in _attributes(map(type, given), _IMPLICIT.union(code.co_names)):
        if issubclass(type(value), property):
            yield from codes_of(value.fget)
        elif type(value) is not FunctionType or value.__name__ in _IMPLICIT:
            yield from codes_of(value)


def _attributes(kinds: Iterable[type], names: frozenset[str]) -> Iterator[Any]:
    for base in {id(base): base for kind in kinds for base in kind.__mro__[:-1]}.values():
        if base.__flags__ & _IS_HEAP_TYPE:
            namespace = vars(base)
            yield from (namespace.get(name) for name in names if name in namespace)
