"""Generates the function that runs one hook point's implementations for one commit.

It takes the hook point's arguments by position, as `a0`, `a1` and so on, and holds the
implementations in its closure. The source depends only on shapes, so a reload that keeps them
compiles nothing.
"""

from __future__ import annotations

import functools
import inspect
import keyword
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hotplug.concurrency.event_loop import ProgramLoop
from hotplug.hooks.dispatch import failures, wrappers
from hotplug.hooks.model.impls import Impl
from hotplug.hooks.model.params import Kind, Params
from hotplug.hooks.model.spec import Spec

if TYPE_CHECKING:
    from hotplug.hooks.dispatch.routing import Planner

MOST_UNROLLED = 32
"""Longer lists run in a loop: unrolled code is a little faster, but slow to compile."""

_Shape = tuple[Params, str, bool]
_NAMES = {
    "isawaitable": inspect.isawaitable,
    "skip": failures.skip,
    "annotate": failures.annotate,
    "misbehaved": wrappers.misbehaved,
    "old_style": wrappers.old_style,
    "unwind": wrappers.unwind,
}


def compile_call(
    spec: Spec, impls: Sequence[Impl], loop: ProgramLoop, planner: Planner | None = None
) -> Callable[..., Any]:
    """`impls` is in call order, wrappers first."""
    if spec.workload is not None:
        return _compile_routed(spec, impls, loop, planner)
    writer = _Writer(spec)
    lines = writer.wrapped(impls) if impls and impls[0].wraps else writer.bare(impls)
    return writer.function(lines, loop)


def compile_winner(spec: Spec, impl: Impl, config: Mapping[str, object]) -> Callable[..., Any]:
    """Runs one strategy. The reference stands in if it raises or returns `None`."""
    writer = _Writer(spec._replace(errors="isolate"), config)
    return writer.function(writer.bare([impl]))


def compile_trial(
    spec: Spec, impl: Impl | None, config: Mapping[str, object]
) -> Callable[..., Any]:
    """Runs one strategy, or the reference, with nothing round it: its errors pass, uncounted."""
    writer = _Writer(spec, config)
    return writer.function(writer.alone(impl) if impl else writer.bare([]))


def compile_workload(spec: Spec) -> Callable[..., Any]:
    writer = _Writer(spec._replace(is_async=False))
    return writer.function([f"return {writer.workload()}"])


def _compile_routed(
    spec: Spec, impls: Sequence[Impl], loop: ProgramLoop, planner: Planner | None
) -> Callable[..., Any]:
    """One strategy answers, inside the wrappers. Until there are winners it is the reference."""
    from hotplug.hooks.dispatch import routing

    outer = [impl for impl in impls if impl.wraps]
    strategies = impls[len(outer) :]
    plan = planner(spec, strategies) if planner and strategies else routing.Plan({})
    writer = _Writer(spec)
    lines = [f"{writer.hold('watch', plan.watch)}({writer.positional})"] if plan.watch else []
    if plan.winners:
        routes = routing.Routes(spec.name, plan, compile_trial(spec, None, {}))
        lines += writer.route(routes.known.get, routes.find, routes.unclassed)
    return writer.function(lines + (writer.wrapped(outer) if outer else writer.bare([])), loop)


@functools.lru_cache(maxsize=512)
def _factory(name: str, source: str) -> Callable[..., Callable[..., Any]]:
    namespace: dict[str, Any] = dict(_NAMES)
    exec(compile(source, f"<hotplug call {name!r}>", "exec"), namespace)
    make: Callable[..., Callable[..., Any]] = namespace["make"]
    return make


def _indent(lines: list[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]


class _Writer:
    """Writes the lines of one call function, and collects the values that they name."""

    def __init__(self, spec: Spec, config: Mapping[str, object] | None = None) -> None:
        self.spec = spec
        self.closure: dict[str, object] = {}
        self.isolate = spec.errors == "isolate"
        self.positional = ", ".join(f"a{index}" for index in range(len(spec.params)))
        self._config = [self._keyword(name, value) for name, value in (config or {}).items()]
        self._routed = False

    def function(self, lines: list[str], loop: ProgramLoop | None = None) -> Callable[..., Any]:
        notice = ["notice()"] if loop and self.spec.is_async else []
        source = [
            f"def make(body, notice, {', '.join(self.closure)}):",
            f"    {'async ' * self.spec.is_async}def call({self.positional}):",
            *_indent(notice + lines, 2),
            "    return call",
        ]
        make = _factory(self.spec.name, "\n".join(source))
        return make(self.spec.body, loop and loop.notice, *self.closure.values())

    def alone(self, impl: Impl) -> list[str]:
        return [*self._start(_shape(impl), self.hold("f", impl.function), "None"), "return r"]

    def workload(self) -> str:
        """The names of its parameters do not matter, except for keyword-only ones."""
        params = tuple(param._replace(optional=False) for param in self.spec.params)
        return f"{self.hold('workload', self.spec.workload)}({self._arguments(params)})"

    def route(self, known: object, find: object, unclassed: object) -> list[str]:
        """Choose `run`, which then takes the body's place."""
        self._routed = True
        return [
            f"try: run = {self.hold('known', known)}(w := {self.workload()})"
            f" or {self.hold('find', find)}(w)",
            f"except Exception as e: run = {self.hold('unclassed', unclassed)}(e)",
        ]

    def bare(self, impls: Sequence[Impl]) -> list[str]:
        if self.spec.firstresult:
            return [*self._each(impls, ["return r"]), f"return {self._fallback()}"]
        return ["out = []", *self._each(impls, ["out.append(r)"]), "return out"]

    def wrapped(self, impls: Sequence[Impl]) -> list[str]:
        outer = [impl for impl in impls if impl.wraps]
        inner = impls[len(outer) :]
        if self.spec.firstresult:
            found = self._each(inner, ["out = r", "break"], leaves_loop=True)
            answer = ["while True:", *_indent([*found, f"out = {self._fallback()}", "break"])]
        else:
            answer = ["out = []", *self._each(inner, ["out.append(r)"])]
        return [
            "started = []; out = error = None",
            "try:",
            *_indent(self._each(outer, []) + answer),
            "except BaseException as raised: error = raised",
            f"try: return unwind(started, out, error, {self.isolate})",
            "finally: error = None",
        ]

    def _each(self, impls: Sequence[Impl], take: list[str], leaves_loop: bool = False) -> list[str]:
        """Run every implementation; `take` deals with a result `r` that is not `None`."""
        if len(impls) > MOST_UNROLLED:
            tail = ["else: r = None", "if r is not None: break"] if leaves_loop else []
            return self._loop(impls, take) + tail
        lines = []
        for impl in impls:
            function, name = self.hold("f", impl.function), self.hold("i", impl)
            start = self._start(_shape(impl), function, name)
            lines += self._step(start, name, impl.wraps, take)
        return lines

    def _loop(self, impls: Sequence[Impl], take: list[str]) -> list[str]:
        shapes: dict[_Shape, int] = {}
        rows = [(i.function, shapes.setdefault(_shape(i), len(shapes)), i) for i in impls]
        starts = []
        for shape, number in shapes.items():
            start = self._start(shape, "f", "i")
            starts += [f"if k == {number}:", *_indent(start)] if len(shapes) > 1 else start
        step = self._step(starts, "i", impls[0].wraps, take)
        return [f"for f, k, i in {self.hold('rows', rows)}:", *_indent(step)]

    def _start(self, shape: _Shape, function: str, impl: str) -> list[str]:
        params, awaited, is_old_style = shape
        call = f"{function}({', '.join(filter(None, [self._arguments(params), *self._config]))})"
        if is_old_style:
            return [f"r = old_style({impl}, {call})"]
        if awaited == "maybe":
            return [f"r = {call}", "if isawaitable(r): r = await r"]
        return [f"r = await {call}" if awaited == "yes" else f"r = {call}"]

    def _step(self, start: list[str], impl: str, wraps: bool, take: list[str]) -> list[str]:
        if wraps:
            no_yield = "except StopIteration: raise misbehaved(r, 'did not yield') from None"
            start = [*start, "try: next(r)", no_yield]
            then = [f"started.append((r, {impl}))"]
        else:
            then = ["if r is not None:", *_indent(take)]
        if self.isolate:
            handler = f"except (Exception, SystemExit) as e: skip({impl}, e)"
        else:
            handler = f"except (Exception, SystemExit) as e: annotate({impl}, e); raise"
        return ["try:", *_indent(start), handler, "else:", *_indent(then)]

    def _arguments(self, params: Params) -> str:
        """Pass what pluggy would, and also keyword-only parameters and matching `*` and `**`."""
        offered = {param.name: f"a{index}" for index, param in enumerate(self.spec.params)}
        spread = {param.kind: f"a{index}" for index, param in enumerate(self.spec.params)}
        has_star = Kind.STAR in spread and any(param.kind is Kind.STAR for param in params)
        in_line = has_star and all(p.name in offered for p in params if p.kind < Kind.STAR)
        parts = []
        for name, kind, optional in params:
            if kind is Kind.STAR:
                parts += [f"*{spread[kind]}"] if in_line else []
            elif kind is Kind.STARS:
                parts += [f"**{spread[kind]}"] if kind in spread else []
            elif name in offered:
                named = kind is Kind.KEYWORD or (kind is Kind.EITHER and optional and not in_line)
                parts.append(f"{name}={offered[name]}" if named else offered[name])
        return ", ".join(parts)

    def _fallback(self) -> str:
        if self.spec.body is None:
            return "None"
        if self._routed:
            return f"{'await ' * self.spec.is_async}run({self.positional})"
        return f"{'await ' * self.spec.is_async}body({self._arguments(self.spec.params)})"

    def _keyword(self, name: str, value: object) -> str:
        if name.isidentifier() and not keyword.iskeyword(name):
            return f"{name}={self.hold('c', value)}"
        return f"**{self.hold('c', {name: value})}"

    def hold(self, prefix: str, value: object) -> str:
        name = f"{prefix}{len(self.closure)}"
        self.closure[name] = value
        return name


def _shape(impl: Impl) -> _Shape:
    return impl.params, impl.awaited, impl.hookwrapper
