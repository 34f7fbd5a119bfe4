"""From `module:qualname` or a hook point's name to functions. Runs none of the program's code."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import CodeType, FunctionType, ModuleType
from typing import Any

from hotplug.base.errors import HotplugError, UsageError, did_you_mean
from hotplug.base.origin import origin_of
from hotplug.base.paths import is_machinery
from hotplug.hooks.dispatch import callers
from hotplug.hooks.model.provider import Provider
from hotplug.host.engine import Engine
from hotplug.loading.generation import Generation
from hotplug.patching.attributes import ABSENT, is_a, namespace_of, walk, wrapped_by
from hotplug.patching.layers import original_code

MAX_TARGETS = 100
_MAX_WRAPPINGS = 20
_LOCALS = ".<locals>."


@dataclass(eq=False)
class TraceTarget:
    """One code object that a trace watches, with the name under which its calls are shown."""

    name: str
    code: CodeType
    function: FunctionType
    """The function that has the code or, for a nested function, the one that defines it."""
    is_nested: bool = False


class TargetPattern:
    """The user's `module:qualname` or hook point name, either of which may have globs."""

    def __init__(self, text: str, engine: Engine) -> None:
        self.text, self._engine = text, engine
        self._module, colon, self._qualname = text.partition(":")
        self.is_hook = not colon
        if not self._module or (colon and not self._qualname) or ":" in self._qualname:
            raise UsageError(
                f"cannot trace {text!r}: write module:qualname, as in shop.pricing:total or "
                "'shop.*:Cart.*', or the name of a hook point"
            )

    def require(self) -> list[TraceTarget]:
        """Return what matches now. Raise an error that says why, if that is nothing or too much."""
        found = self.find()
        if len(found) > MAX_TARGETS:
            some = ", ".join(target.name for target in found[:3])
            raise UsageError(
                f"{self.text!r} matches more than {MAX_TARGETS} functions ({some}, ...); "
                "narrow the pattern, or use `hotplug profile` to see where the time goes"
            )
        if not found:
            raise HotplugError(self._why_none())
        return found

    def find(self, modules: Mapping[str, object] | None = None) -> list[TraceTarget]:
        """Return the matches in `modules`, or in all loaded ones. Stop once there are too many."""
        found: dict[int, TraceTarget] = {}
        for target in self._hooks() if self.is_hook else self._functions(modules):
            found.setdefault(id(target.code), target)
            if len(found) > MAX_TARGETS:
                break
        return list(found.values())

    def find_in(self, generation: Generation) -> list[TraceTarget]:
        """Return the matches in a generation that is about to go live, and in those it imports."""
        if self.is_hook:
            return list(self._adopted(generation))
        return [
            target for each in generation.import_closure() for target in self.find(each.modules)
        ]

    def _hook_names(self) -> list[str]:
        commit = self._engine.registry.current
        names = {n for n, spec in commit.specs.items() if spec.module}
        for provider in commit.providers:
            names.update(self._engine.registry.extension_impls(provider))
        return sorted(name for name in names if not name.startswith("hotplug_"))

    def _hooks(self) -> Iterator[TraceTarget]:
        for name in self._hook_names():
            if fnmatchcase(name, self.text):
                for function in self._engine.registry.callers_of(name):
                    yield TraceTarget(name, original_code(function), function)
        for provider in self._engine.registry.current.providers:
            yield from self._adopted(provider)

    def _adopted(self, provider: Provider) -> Iterator[TraceTarget]:
        """Yield the implementations of adopted hooks, which have no function of their own."""
        for name, impls in self._engine.registry.extension_impls(provider).items():
            if not fnmatchcase(name, self.text):
                continue
            for impl in impls:
                for function in functions_in(impl.function, name):
                    yield TraceTarget(name, original_code(function), function)

    def _functions(self, modules: Mapping[str, object] | None) -> Iterator[TraceTarget]:
        outer, is_nested, _ = self._qualname.partition(_LOCALS)
        for name, module in self._modules(self._loaded() if modules is None else modules):
            if _is_glob(outer):
                chosen = [each for each in _defined_in(module) if fnmatchcase(each[0], outer)]
            else:
                chosen = [(outer, walk(module, outer)[-1])]
            for path, value in chosen:
                for function in functions_in(value, path.rpartition(".")[2]):
                    target = TraceTarget(f"{name}:{path}", original_code(function), function)
                    if _may_trace(function):
                        yield from self._nested(name, target) if is_nested else [target]

    def _nested(self, module: str, outer: TraceTarget) -> Iterator[TraceTarget]:
        for code in outer.code.co_consts:
            if isinstance(code, CodeType):
                inner = TraceTarget(f"{module}:{code.co_qualname}", code, outer.function, True)
                wanted = self._qualname.partition(_LOCALS)[2]
                if fnmatchcase(code.co_qualname.partition(_LOCALS)[2], wanted):
                    yield inner
                yield from self._nested(module, inner)

    def _loaded(self) -> dict[str, object]:
        """Return all modules by name, with the live generations' own.

        While a plugin reloads, `sys.modules` has only a proxy for its live generation.
        """
        modules: dict[str, object] = dict(sys.modules)
        for generation in self._engine.live_generations():
            modules.update(generation.modules)
        return modules

    def _modules(self, modules: Mapping[str, object]) -> Iterator[tuple[str, object]]:
        for name, module in list(modules.items()):
            if is_a(module, ModuleType):
                namespace = namespace_of(module)
                names = [n for n in self._names(name, namespace) if fnmatchcase(n, self._module)]
                if names:
                    yield names[0], module

    def _names(self, name: str, namespace: dict[str, Any]) -> list[str]:
        """Return a module's names. A plugin also has its short one, and a script its file's."""
        if name == "__main__" and isinstance(file := namespace.get("__file__"), str):
            stem = os.path.splitext(os.path.basename(file))[0]
            return [getattr(namespace.get("__spec__"), "name", stem), name]
        return [name.removeprefix(f"{self._engine.prefix}."), name]

    def _as_module(self) -> str:
        """Return advice for a target that is a bare module, or has a dot in place of the colon."""
        known = {each for name in self._loaded() for each in self._names(name, {})}
        parts = self.text.split(".")
        for length in range(len(parts), 0, -1):
            if (module := ".".join(parts[:length])) in known:
                return f"; did you mean '{module}:{'.'.join(parts[length:]) or '*'}'?"
        return ""

    def _why_none(self) -> str:
        if self.is_hook:
            known = self._hook_names()
            listing = f"; the hook points are {', '.join(known[:12])}" if known else ""
            advice = self._as_module() or did_you_mean(self.text, known)
            advice = advice or f"{listing}; write a function as module:name"
            return f"no hook point matches {self.text!r}{advice}"
        modules = [module for _, module in self._modules(self._loaded())]
        if not modules:
            known = [self._names(name, {})[0] for name in list(sys.modules)]
            stem = os.path.basename(self._module).removesuffix(".py")
            advice = did_you_mean(stem, known) or "; trace it once it has been imported"
            return f"the program has imported no module that matches {self._module!r}{advice}"
        value = walk(modules[0], self._qualname)[-1]
        if is_a(value, type):
            return f"{self.text} is a class; name a method, or all of them: '{self.text}.*'"
        if functions_in(value):
            return f"{self.text} is part of hotplug, which does not trace itself"
        if value is not ABSENT:
            kind = "written in C" if callable(value) else f"of type {type(value).__name__}"
            return f"{self.text} is {kind}, not a Python function; trace a function that uses it"
        known = [path for module in modules for path, _ in _defined_in(module)]
        advice = did_you_mean(self._qualname, known) or f"; '{self._module}:*' matches them all"
        return f"no function in {self._module} matches {self._qualname!r}{advice}"


def functions_in(value: Any, name: str = "") -> list[FunctionType]:
    """Return the functions that the user wrote, from inside descriptors and decorators."""
    for _ in range(_MAX_WRAPPINGS):
        if is_a(value, property):
            return [f for part in (value.fget, value.fset, value.fdel) for f in functions_in(part)]
        if type(value) is FunctionType and is_hook_point(original_code(value)):
            break
        inner = _enclosed(value, name) or wrapped_by(value)
        if inner is None:
            break
        value = inner
    return [value] if type(value) is FunctionType else []


def is_hook_point(code: CodeType) -> bool:
    """Whether this is the code of a hook point."""
    return code.co_filename == callers.FILENAME


def _enclosed(value: object, name: str) -> FunctionType | None:
    """Return the function inside a decorator that does not use `functools.wraps`."""
    held = []
    if type(value) is FunctionType:
        if value.__name__ == name:
            return None
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell raises this.
                held.append(cell.cell_contents)
    elif callable(value):
        held += namespace_of(value).copy().values()
    return next((f for f in held if type(f) is FunctionType and f.__name__ == name), None)


def _may_trace(function: FunctionType) -> bool:
    code = original_code(function)
    is_ours = is_machinery(code.co_filename) and not origin_of(function.__globals__)
    return is_hook_point(code) or not is_ours


def _is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def _defined_in(module: object) -> Iterator[tuple[str, object]]:
    """Yield the functions and methods that a module defines, leaving out what it imports."""
    namespace = namespace_of(module)
    return _definitions(namespace, namespace.get("__name__"))


def _definitions(
    namespace: Mapping[str, Any], module: object, prefix: str = ""
) -> Iterator[tuple[str, object]]:
    for name, value in list(namespace.items()):
        path = f"{prefix}{name}"
        if is_a(value, type):
            if vars(value).get("__module__") == module and value.__qualname__ == path:
                yield from _definitions(vars(value), module, f"{path}.")
        elif any(function.__module__ == module for function in functions_in(value, str(name))):
            yield path, value
