"""Follows calls backwards from a changed function, to what has kept a result of its old code.

It sees a call whose callee has a global name, as in `build()`, `shop.Cart()` and `cart.total()`,
or is a method of `self`. It does not see a call through a local variable.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from hotplug.extensions.inplace import live
from hotplug.extensions.inplace.live import Namespace
from hotplug.extensions.inplace.modules import ImportedFile, mentioning
from hotplug.extensions.inplace.usage import Use
from hotplug.patching import attributes, layers
from hotplug.patching.attributes import is_a

COMPILERS = ("numba", "jax", "jaxlib", "triton", "taichi", "warp", "tensorflow", "torch.jit")
"""These packages compile a function once, and would not notice that its code has changed."""
_FACTORIES = ("create_app", "make_app")
"""By convention, a server calls a function of this name once, as it starts."""
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")


class Definition(NamedTuple):
    """A function of a covered file."""

    file: ImportedFile
    qualname: str

    def values(self) -> Iterator[Any]:
        """Yield what has the function's name, and all that this wraps."""
        for namespace in self.file.namespaces:
            yield from live.unwrapped(live.resolve(namespace, self.qualname.split(".")))


class Dependents:
    """Some functions, and all that call them, directly or not."""

    def __init__(self, files: Iterable[ImportedFile], start: Iterable[Definition]) -> None:
        self._files = list(files)
        self.functions = {definition: definition for definition in start}
        """Each of them, with the function in `start` that it leads to."""
        self.finished_calls: dict[Definition, str] = {}
        """For functions in `start`, what has called them and is done: "top-level code at X"."""
        self.may_run_again = False
        """Whether any of them is called by something else than that."""
        pending = list(self.functions)
        while pending:
            callee = pending.pop()
            if not (calls := list(self._calls_of(callee))):
                self._note_outside_call(callee)
            for file, use in calls:
                if not use.position.owner:
                    self._note_top_level_call(self.functions[callee], file, use)
                elif (caller := Definition(file, use.position.owner)) not in self.functions:
                    self.functions[caller] = self.functions[callee]
                    pending.append(caller)

    def compiled(self) -> Definition | None:
        """Return one of the functions that a compiler has taken over, if there is one."""
        if not any(name in sys.modules for name in COMPILERS):
            return None
        values = {definition: list(definition.values()) for definition in self.functions}
        for definition, wrappers in values.items():
            if any(map(_is_compiler, wrappers)):
                return definition
        # After `fast = jit(step)`, the name does not lead to the compiler. The heap does.
        functions = {d: [v for v in vs if type(v) is FunctionType] for d, vs in values.items()}
        if not _is_held_by_compiler([each for group in functions.values() for each in group]):
            return None
        return next((d for d, group in functions.items() if _is_held_by_compiler(group)), None)

    def _calls_of(self, callee: Definition) -> Iterator[tuple[ImportedFile, Use]]:
        *scopes, name = callee.qualname.split(".")
        for spelled in [name, scopes[-1]] if scopes and name in _CONSTRUCTORS else [name]:
            for file, source in mentioning(self._files, spelled):
                for use in source.usage.of(spelled):
                    if any(_calls(use, namespace, callee) for namespace in file.namespaces):
                        yield file, use

    def _note_top_level_call(self, callee: Definition, file: ImportedFile, use: Use) -> None:
        is_main = any(each.get("__name__") == "__main__" for each in file.namespaces)
        if file.serving and (is_main or not use.position.is_main_only):
            line = file.running_line()
            if line is None or line > use.position.ends_at:
                place = file.serving.place(use.line)
                self.finished_calls.setdefault(callee, f"top-level code at {place}")
            else:
                self.may_run_again = True

    def _note_outside_call(self, callee: Definition) -> None:
        if callee.qualname in _FACTORIES:
            self.finished_calls.setdefault(self.functions[callee], "the server's start-up")
        else:
            self.may_run_again = True


def clear_caches(definitions: Iterable[Definition]) -> None:
    """Empty the `functools.cache` of each of these functions that has one."""
    for definition in definitions:
        for value in definition.values():
            if live.is_cache(value):
                value.cache_clear()


def _is_compiler(value: object) -> bool:
    return f"{live.module_of(value)}.".startswith(tuple(f"{name}." for name in COMPILERS))


def _is_held_by_compiler(functions: list[Any]) -> bool:
    return bool(functions) and any(map(_is_compiler, live.holders(functions)))


def _calls(use: Use, namespace: Namespace, callee: Definition) -> bool:
    parts, at = use.parts, use.position
    if at.owner and callee.qualname == f"{at.owner}.<locals>.{parts[0]}":
        return use.is_call and callee.file.has(namespace)
    if parts[0] in ("self", "cls") and at.owner_class:
        parts = (*at.owner_class.split("."), *parts[1:])
    value = live.resolve(namespace, parts)
    if not use.is_call and not is_a(value, property):
        return False
    return any(
        callee.file.has(function.__globals__)
        and layers.original_code(function).co_qualname == callee.qualname
        for function in _entered_by(value)
    )


def _entered_by(value: Any) -> Iterator[FunctionType]:
    """Yield the functions that a call of this value runs, as far as that shows from outside."""
    entries = [value]
    if is_a(value, type):
        entries = [attributes.class_attribute(value, name) for name in _CONSTRUCTORS]
    for each in (inner for entry in entries for inner in live.unwrapped(entry)):
        if type(each) is FunctionType:
            yield each
            for cell in each.__closure__ or ():
                with contextlib.suppress(ValueError):  # An empty cell raises this.
                    if type(cell.cell_contents) is FunctionType:
                        yield cell.cell_contents
