"""Puts layers round a function in place, so that references taken earlier see them too.

    layer = add_layer(function, wrap)     # every call now goes to wrap(layer.inner)
    layer.remove()

`wrap(inner)` is called once, and returns what takes each call, with the arguments exactly as the
caller passed them. `inner` runs the layers below and then the original code. It is a function of
the original's kind, and what `wrap` returns must give the same kind of result: an awaitable for a
coroutine function, an iterable for a generator function, an async iterable for an async generator
function. For those three, the layer is entered when the result is first awaited or iterated.

There is one table of layers for each function, whoever adds them, and they come and go in any
order and from any thread. Each change is one assignment to a `__code__`, which calls under way do
not notice. With the last layer the function gets back its own code object.
`inspect.signature`, `iscoroutinefunction` and their kin stay true throughout, because the function
has a `__wrapped__` meanwhile. `decorated` tells the program's own from that one.

`original_code(function)` is the code that runs beneath the layers, which is the one to give to
`sys.monitoring`. Each layer adds a frame that has the function's file and first line, and for
whose code `is_trampoline` is true.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import itertools
import operator
import os
import warnings
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakSet

from hotplug.concurrency import locks

KINDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PREFIX = "<around "
_LAYER = "the layer goes here"
_ENTRY = f"{_LAYER!r}.cell.cell_contents[0][{_LAYER!r}]"
_ARGUMENTS = "*_hotplug_args, **_hotplug_kwargs"
# A call holds its entry, as a hook point's caller does, so that a retired generation's clean-ups
# wait for it. A generator holds none, and is not waited for.
_HOLDING_BODY = f"""\
_hotplug_entry = {_ENTRY}
try: return AWAIT _hotplug_entry[0]({_ARGUMENTS})
except:
    {_LAYER!r}.raised(_hotplug_entry)
    raise
finally: del _hotplug_entry"""
_GENERATOR_BODY = f"""\
try: {{}}
except Exception:
    {_LAYER!r}.raised({_ENTRY})
    raise"""
_BODIES = {
    0: _HOLDING_BODY.replace("AWAIT", ""),
    inspect.CO_COROUTINE: _HOLDING_BODY.replace("AWAIT", "await"),
    inspect.CO_GENERATOR: _GENERATOR_BODY.format(f"return (yield from {_ENTRY}[0]({_ARGUMENTS}))"),
    inspect.CO_ASYNC_GENERATOR: f"""\
_hotplug_items = {_ENTRY}[0]({_ARGUMENTS}).__aiter__()
_hotplug_step = _hotplug_items.__anext__()
while True:
    try: _hotplug_item = await _hotplug_step
    except StopAsyncIteration: return
    except Exception:
        {_LAYER!r}.raised({_ENTRY})
        raise
    try: _hotplug_item = yield _hotplug_item
    except GeneratorExit:
        if hasattr(_hotplug_items, "aclose"): await _hotplug_items.aclose()
        raise
    except BaseException as _hotplug_error:
        if not hasattr(_hotplug_items, "athrow"): raise
        _hotplug_step = _hotplug_items.athrow(_hotplug_error)
    else:
        if _hotplug_item is None: _hotplug_step = _hotplug_items.__anext__()
        else: _hotplug_step = _hotplug_items.asend(_hotplug_item)""",
}

code_listeners: list[Callable[[], None]] = []
"""Each of these is called once `set_together` has given functions new code."""
_locks = locks.rlocks_by_pid()
_tables: dict[FunctionType, _LayerTable] = {}
_signature_copies: WeakSet[FunctionType] = WeakSet()


class Layer:
    """One layer, which does nothing until it is attached.

    Each call runs `cell.cell_contents[0][layer][0]`, and holds that pair until it returns. This
    is the shape of a registry's cell, so a layer can follow its commits.
    """

    __slots__ = ("cell", "function", "inner", "rank")

    def __init__(self, function: FunctionType, cell: CellType, rank: int = 0) -> None:
        self.function, self.cell = function, cell
        self.rank = rank
        """A layer lies outside those of lower rank, and outside older ones of its own."""
        self.inner = _copy(function)
        _add_signature_copy(self.inner)

    def attach(self) -> None:
        with _locks[os.getpid()]:
            table = _tables.get(self.function) or _LayerTable(self.function)
            table.add(self)

    def remove(self) -> None:
        """Detach the layer, if it is attached."""
        with _locks[os.getpid()]:
            if table := _tables.get(self.function):
                table.remove(self)

    def raised(self, entry: Any) -> None:
        """Override this to see an exception leave a call. A generator passes the latest entry."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a layer that does nothing, for functions that cloudpickle sends by value."""
        return _passing_layer, (_copy(self.function),)


def add_layer(
    function: FunctionType, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Layer:
    """Send every call of `function` to `wrap(inner)`, outside any `around` wrappers."""
    layer = _fixed_layer(function, wrap)
    layer.attach()
    return layer


def original_code(function: FunctionType) -> CodeType:
    """Return the function's own code, whether or not it has layers."""
    with _locks[os.getpid()]:
        table = _tables.get(function)
        return table.original if table else function.__code__


def decorated(function: FunctionType) -> Any:
    """Return what the program itself has put in the function's `__wrapped__`, or `None`."""
    inside = vars(function).get("__wrapped__")
    return None if type(inside) is FunctionType and inside in _signature_copies else inside


def set_code(function: FunctionType, code: CodeType) -> None:
    """Give a function other code of its own, beneath any layers."""
    with _locks[os.getpid()], contextlib.ExitStack() as stack:
        # Python 3.13 warns when the kind of a function's code changes.
        if (code.co_flags ^ function.__code__.co_flags) & KINDS:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        if table := _tables.get(function):
            table.rebase(code)
        else:
            function.__code__ = code


def set_together(codes: Mapping[FunctionType, CodeType], writes: list[tuple[Any, ...]]) -> None:
    """Make some writes, each a C function with its arguments, and then do as `set_code` for all.

    It is all one call of C code, during which no other thread runs, except that a function which
    has layers or changes its kind comes just afterwards.
    """
    with _locks[os.getpid()]:
        later = {
            function
            for function, code in codes.items()
            if function in _tables or (code.co_flags ^ function.__code__.co_flags) & KINDS
        }
        plain = [(setattr, f, "__code__", code) for f, code in codes.items() if f not in later]
        list(itertools.starmap(operator.call, [*writes, *plain]))
        for function in later:
            share_defaults(function)
            set_code(function, codes[function])
    for listener in list(code_listeners):
        listener()


def share_defaults(function: FunctionType) -> None:
    """Let the code beneath any layers see a change to the function's defaults."""
    with _locks[os.getpid()]:
        if function not in _tables:
            return
        for layer in _tables[function].layers:
            layer.inner.__defaults__ = function.__defaults__
            layer.inner.__kwdefaults__ = function.__kwdefaults__


def is_trampoline(code: CodeType) -> bool:
    return code.co_name.startswith(_PREFIX)


class _LayerTable:
    """The layers of one function. Each layer's `inner` has the code that enters the next."""

    def __init__(self, function: FunctionType) -> None:
        self.function, self.original = function, function.__code__
        self.layers: dict[Layer, CodeType] = {}
        """The layers from the innermost, each with its trampoline."""
        self.signature_copy = _add_signature_copy(function)
        _tables[function] = self

    def add(self, layer: Layer) -> None:
        if layer not in self.layers:
            layers = self.layers | {layer: _trampoline(self.original, layer)}
            self.layers = dict(sorted(layers.items(), key=lambda item: item[0].rank))
            self._link()

    def remove(self, layer: Layer) -> None:
        if self.layers.pop(layer, None):
            self._link()
        if not self.layers:
            del _tables[self.function]
            if (
                self.signature_copy
                and vars(self.function).get("__wrapped__") is self.signature_copy
            ):
                del vars(self.function)["__wrapped__"]

    def rebase(self, code: CodeType) -> None:
        self.original = code
        if self.signature_copy:
            self.signature_copy.__code__ = code
        self.layers = {layer: _trampoline(code, layer) for layer in self.layers}
        self._link()

    def _link(self) -> None:
        """Link from the inside out, so that a layer is complete before any call can reach it."""
        code = self.original
        for layer, trampoline in self.layers.items():
            layer.inner.__code__, code = code, trampoline
        self.function.__code__ = code


def _fixed_layer(function: FunctionType, wrap: Callable[[Any], Any]) -> Layer:
    layer = Layer(function, CellType(), rank=1)
    layer.cell.cell_contents = [{layer: (wrap(layer.inner), None)}]
    return layer


def _passing_layer(function: FunctionType) -> Layer:
    return _fixed_layer(function, lambda inner: inner)


def _copy(function: FunctionType) -> FunctionType:
    code, closure = original_code(function), function.__closure__
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]
    vars(copy).update(vars(function))
    # Since Python 3.14, `update_wrapper` does not copy `__annotations__`.
    if getattr(function, "__annotate__", None) is None:
        copy.__annotations__ = function.__annotations__
    return copy


def _add_signature_copy(function: FunctionType) -> FunctionType | None:
    """Give a function a copy of itself as `__wrapped__`, from which its signature can be read.

    A `__signature__` would not do: pluggy ignores it, and `inspect` then ignores `eval_str`.
    """
    if "__wrapped__" in vars(function):
        return None
    _signature_copies.add(signature_copy := _copy(function))
    vars(function)["__wrapped__"] = signature_copy
    return signature_copy


def _trampoline(original: CodeType, layer: Layer) -> CodeType:
    code = _template(original.co_flags & KINDS, len(original.co_freevars))
    return code.replace(
        co_consts=tuple(layer if const == _LAYER else const for const in code.co_consts),
        co_flags=code.co_flags | original.co_flags & inspect.CO_ITERABLE_COROUTINE,
        co_freevars=original.co_freevars,
        co_filename=original.co_filename,
        co_firstlineno=original.co_firstlineno,
        co_name=f"{_PREFIX}{original.co_name}>",
        co_qualname=f"{_PREFIX}{original.co_qualname}>",
    )


@functools.cache
def _template(kind: int, free: int) -> CodeType:
    """Compile a trampoline that is all on one line, and has `free` free variables."""
    names = ", ".join(f"free{index}" for index in range(free))
    is_async = kind in (inspect.CO_COROUTINE, inspect.CO_ASYNC_GENERATOR)
    source = [
        f"def outer({names}):",
        f"    {'async ' * is_async}def trampoline({_ARGUMENTS}):",
        *(f"        {line}" for line in [*_BODIES[kind].split("\n"), names]),
    ]
    tree = ast.parse("\n".join(source))
    for node in ast.walk(tree):
        vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    code = compile(tree, "<hotplug>", "exec", dont_inherit=True)
    for _ in range(2):
        code = next(const for const in code.co_consts if isinstance(const, CodeType))
    return code
