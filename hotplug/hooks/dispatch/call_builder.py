"""Writes and compiles the source of one call function.

The function takes the hook point's arguments by position, as `a0`, `a1` and so on, and holds the
implementations in its closure. Its source depends only on their shapes, so a reload that keeps
those compiles nothing. For one implementation whose errors are isolated, it reads:

    def call(a0):
        try: r0 = f1(a0)  # isolated
        except (Exception, SystemExit) as e: skip(impls0[0], e); r0 = None
        if r0 is not None: out = [r0]
        else: ...
        return out
"""

from __future__ import annotations

import bisect
import functools
import inspect
import keyword
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from types import FrameType
from typing import Any

from hotplug.concurrency.event_loop import ProgramLoop
from hotplug.hooks.dispatch import failures, recursion, wrappers
from hotplug.hooks.model.lineup import shapes_of
from hotplug.hooks.model.params import Kind, Params, Shape
from hotplug.hooks.model.provider import Impl
from hotplug.hooks.model.spec import Spec

_MAX_UNROLLED = 32
"""Longer lists run in a loop: unrolled code is a little faster, but slow to compile."""

_MAX_COPIED = 1000
"""Up to this length, a save copies the functions out of a list, which makes the loop quicker."""

_ISOLATED = "  # isolated"
"""This ends each generated line whose errors are isolated."""

_Step = Callable[[str, list[str]], list[str]]
"""Takes an expression for one implementation and the lines that call it, and wraps those lines."""

_GLOBALS = {
    "isawaitable": inspect.isawaitable,
    "skip": failures.skip,
    "annotate": failures.annotate,
    "misbehaved": wrappers.misbehaved,
    "old_style": wrappers.old_style,
    "error_after": wrappers.error_after,
    "yielded_again": wrappers.yielded_again,
}


def split_wrappers(impls: Sequence[Impl]) -> tuple[Sequence[Impl], Sequence[Impl]]:
    """Divide a list in call order into its wrappers, which come first, and the rest."""
    count = bisect.bisect_left(impls, True, key=lambda impl: not impl.wraps)
    return (impls[:count], impls[count:]) if count else ((), impls)


class CallBuilder:
    """Writes the lines of one call function, and collects the values that they name.

    `config` has the keyword arguments that a tuned strategy gets besides the hook point's own.
    """

    def __init__(self, spec: Spec, config: Mapping[str, object] | None = None) -> None:
        self.positional = ", ".join(f"a{index}" for index in range(len(spec.params)))
        self._spec = spec
        self._closure: dict[str, object] = {}
        self._isolate = spec.errors == "isolate"
        self._config = [self._keyword(name, value) for name, value in (config or {}).items()]
        self._routed = False

    def function(self, lines: list[str], loop: ProgramLoop | None = None) -> Callable[..., Any]:
        """Make the function whose body is `lines`. An async one tells `loop` where it runs."""
        notice = ["notice()"] if loop and self._spec.is_async else []
        source = [
            f"def make(body, notice, {', '.join(self._closure)}):",
            f"    {'async ' * self._spec.is_async}def call({self.positional}):",
            *_indent(notice + lines, 2),
            "    return call",
        ]
        make = _factory(self._spec.name, "\n".join(source))
        return make(self._spec.body, loop and loop.notice, *self._closure.values())

    def capture(self, prefix: str, value: object) -> str:
        """Put a value in the closure, and return its name there."""
        name = f"{prefix}{len(self._closure)}"
        self._closure[name] = value
        return name

    def call_alone(self, impl: Impl) -> list[str]:
        """Return one implementation's result, and let its errors pass uncounted."""
        return [*self._call(impl.shape, self.capture("f", impl.function), "None"), "return r"]

    def call_all(self, outer: Sequence[Impl], inner: Sequence[Impl]) -> list[str]:
        """Run the implementations `inner` inside the wrappers `outer`, and return the outcome."""
        if outer:
            return self._wrapped(outer, inner)
        if self._is_concurrent(inner):
            return [*self._gather(inner), "return out"]
        if self._spec.firstresult:
            return [*self._each(inner, "return r"), f"return {self._fallback()}"]
        return [*self._collect(inner), "return out"]

    def workload(self) -> str:
        """The call of `workload=`. Its parameters' names matter only if they are keyword-only."""
        params = tuple(param._replace(optional=False) for param in self._spec.params)
        return f"{self.capture('workload', self._spec.workload)}({self._arguments(params)})"

    def route(self, known: object, find: object, on_error: object) -> list[str]:
        """Choose the function `run` by the call's workload. It then takes the body's place."""
        self._routed = True
        return [
            f"try: run = {self.capture('known', known)}(w := {self.workload()})"
            f" or {self.capture('find', find)}(w)",
            f"except Exception as e: run = {self.capture('on_error', on_error)}(e)",
        ]

    def _collect(self, impls: Sequence[Impl]) -> list[str]:
        """Leave the results that are not `None` in the list `out`."""
        if not 0 < len(impls) <= _MAX_UNROLLED:
            return ["out = []", *self._each(impls, "out.append(r)")]
        lines, results = [], [f"r{index}" for index in range(len(impls))]
        for r, (impl, name, function) in zip(results, self._unrolled(impls), strict=True):
            lines += self._guarded(self._call(impl.shape, function, name, r), name, f"{r} = None")
        # Making a list with its items is quicker than appending them to an empty one.
        all_answered = " and ".join(f"{r} is not None" for r in results)
        return [
            *lines,
            f"if {all_answered}: out = [{', '.join(results)}]",
            "else:",
            *_indent(["out = []", *(f"if {r} is not None: out.append({r})" for r in results)]),
        ]

    def _first(self, impls: Sequence[Impl]) -> list[str]:
        """Leave the first result that is not `None`, or else the body's, in `out`."""
        lines = self._each(impls, "out = r; break")
        if len(impls) > _MAX_UNROLLED:
            return [*lines, f"else: out = {self._fallback()}"]
        return ["while True:", *_indent([*lines, f"out = {self._fallback()}", "break"])]

    def _is_concurrent(self, impls: Sequence[Impl]) -> bool:
        return self._spec.concurrent and len(impls) > 1

    def _gather(self, impls: Sequence[Impl]) -> list[str]:
        """Leave the same in `out` as `_collect` or `_first`, but run all at the same time."""
        from hotplug.hooks.dispatch.concurrent import gather  # It imports asyncio.

        runs, first = [], self._spec.firstresult
        for impl in impls:
            builder = CallBuilder(self._spec._replace(firstresult=False))
            runs.append(builder.function(builder.call_all([], [impl])))
        run_all = self.capture("gather", functools.partial(gather, runs, first))
        lines = [f"out = await {run_all}({self.positional})"]
        return [*lines, f"out = out[0] if out else {self._fallback()}"] if first else lines

    def _each(self, impls: Sequence[Impl], take: str) -> list[str]:
        """Run every implementation. The statement `take` gets each result `r` but `None`."""

        def step(impl: str, call: list[str]) -> list[str]:
            return [*self._guarded(call, impl), "else:", f"    if r is not None: {take}"]

        if len(impls) > _MAX_UNROLLED:
            return self._loop(impls, step)
        lines = []
        for impl, name, function in self._unrolled(impls):
            lines += step(name, self._call(impl.shape, function, name))
        return lines

    def _wrapped(self, outer: Sequence[Impl], inner: Sequence[Impl]) -> list[str]:
        """Start the wrappers, run the rest, and hand each wrapper the outcome, innermost first."""
        if len(outer) > _MAX_UNROLLED:
            setup = "started = []; out = error = None"
            start = self._loop(outer, lambda i, c: self._start(i, c, f"started.append((r, {i}))"))
            finish = ["for g, i in reversed(started):", *_indent(self._finish("g", "i"))]
        else:
            setup = "".join(f"g{index} = " for index in range(len(outer))) + "out = error = None"
            start, finish = [], []
            for index, (impl, name, function) in enumerate(self._unrolled(outer)):
                g = f"g{index}"
                start += self._start(name, self._call(impl.shape, function, name), f"{g} = r")
                finish[:0] = [f"if {g} is not None:", *_indent(self._finish(g, name))]
        if self._is_concurrent(inner):
            answer = self._gather(inner)
        else:
            answer = self._first(inner) if self._spec.firstresult else self._collect(inner)
        return [
            setup,
            "try:",
            *_indent(start + answer),
            "except BaseException as raised: error = raised",
            "try:",
            *_indent([*finish, "if error is None: return out", "raise error"]),
            "finally: error = None",  # This frame is in the error's traceback: avoid a cycle.
        ]

    def _start(self, impl: str, call: list[str], keep: str) -> list[str]:
        """Run a wrapper up to its `yield`. The statement `keep` then gets its generator `r`."""
        advance = ["for _ in r: break", "else: raise misbehaved(r, 'did not yield')"]
        return [*self._guarded(call + advance, impl), f"else: {keep}"]

    def _finish(self, generator: str, impl: str) -> list[str]:
        """Resume a wrapper with `out` or `error`, and replace those with what it makes of them."""
        resume = f"{generator}.send(out) if error is None else {generator}.throw(error)"
        return [
            *self._try([f"{resume}; {generator}.close()"]),
            "except StopIteration as stop: out = stop.value; error = None",
            "except BaseException as e:",
            f"    try: error = error_after({impl}, e, error, {self._isolate})",
            # Even if that raises, as it does on a full stack, the outer wrappers must be resumed.
            "    except BaseException as worse: error = worse",
            f"else: yielded_again({impl}, {generator}, {self._isolate})",
        ]

    def _unrolled(self, impls: Sequence[Impl]) -> list[tuple[Impl, str, str]]:
        """Each implementation, with an expression for it and one for its function."""
        # Every call copies the closure, so what only a failure needs shares one variable.
        listed = self.capture("impls", impls)
        names = (f"{listed}[{number}]" for number in range(len(impls)))
        return [(i, name, self._function(i, name)) for i, name in zip(impls, names, strict=True)]

    def _function(self, impl: Impl, name: str) -> str:
        """Return an expression for the function to call. With `--metrics`, it counts the call."""
        function = self.capture("f", impl.function)
        if impl.meter is None:
            return function
        return _counted(function, self.capture("m", impl.meter), name)

    def _loop(self, impls: Sequence[Impl], step: _Step) -> list[str]:
        """Run `step` for each implementation, in a loop.

        Every save comes here, however many plugins there are, so only C code goes through them.
        """
        shapes, listed = set(shapes_of(impls)), self.capture("impls", impls)
        is_counted = impls[0].meter is not None
        if len(shapes) == 1 and len(impls) <= _MAX_COPIED and not is_counted:
            # The loop reads only the functions. A failure finds its place from how many are left.
            functions = self.capture("functions", tuple(map(attrgetter("function"), impls)))
            impl = f"{listed}[-1 - left.__length_hint__()]"
            body = step(impl, self._call(shapes.pop(), "f", impl))
            return [f"for f in (left := iter({functions})):", *_indent(body)]
        call = [
            f"m = i.meter; f = {_counted('i.function', 'm', 'i')}"
            if is_counted
            else "f = i.function"
        ]
        for shape in sorted(shapes, key=id):
            call.append(f"if i.shape is {self.capture('shape', shape)}:")
            call += _indent(self._call(shape, "f", "i"))
        return [f"for i in {listed}:", *_indent(step("i", call))]

    def _call(self, shape: Shape, function: str, impl: str, r: str = "r") -> list[str]:
        """Call one implementation, and leave its result in the variable `r`."""
        arguments = filter(None, [self._arguments(shape.params), *self._config])
        call = f"{function}({', '.join(arguments)})"
        if shape.is_old_style:
            return [f"{r} = old_style({impl}, {call})"]
        if shape.awaited == "maybe":
            return [f"{r} = {call}", f"if isawaitable({r}): {r} = await {r}"]
        return [f"{r} = await {call}" if shape.awaited == "yes" else f"{r} = {call}"]

    def _guarded(self, lines: list[str], impl: str, if_skipped: str = "pass") -> list[str]:
        """Run `lines` in a `try` that blames `impl` for their errors. An `else` may follow."""
        if self._isolate:
            handler = f"skip({impl}, e); {if_skipped}"
        else:
            handler = f"annotate({impl}, e); raise"
        return [*self._try(lines), f"except (Exception, SystemExit) as e: {handler}"]

    def _try(self, lines: list[str]) -> list[str]:
        if self._isolate:
            lines = [line + _ISOLATED for line in lines]
        # A `try` on a line of its own costs an instruction.
        return [f"try: {lines[0]}"] if len(lines) == 1 else ["try:", *_indent(lines)]

    def _arguments(self, params: Params) -> str:
        """Pass what pluggy would, and also keyword-only parameters and matching `*` and `**`."""
        offered = {param.name: f"a{index}" for index, param in enumerate(self._spec.params)}
        spread = {param.kind: f"a{index}" for index, param in enumerate(self._spec.params)}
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
        if self._spec.body is None:
            return "None"
        if self._routed:
            return f"{'await ' * self._spec.is_async}run({self.positional})"
        return f"{'await ' * self._spec.is_async}body({self._arguments(self._spec.params)})"

    def _keyword(self, name: str, value: object) -> str:
        if name.isidentifier() and not keyword.iskeyword(name):
            return f"{name}={self.capture('c', value)}"
        return f"**{self.capture('c', {name: value})}"


@functools.lru_cache(maxsize=512)
def _factory(hook: str, source: str) -> Callable[..., Callable[..., Any]]:
    """Compile `source`, and return the function that makes a call from its closure's values."""
    numbered = enumerate(source.split("\n"), 1)
    isolated = {number for number, line in numbered if line.endswith(_ISOLATED)}

    def describe(frame: FrameType) -> recursion.ActiveCall:
        return recursion.ActiveCall(id(frame.f_code), frame.f_lineno in isolated)

    namespace: dict[str, Any] = {**_GLOBALS, recursion.DESCRIBER: describe}
    exec(compile(source, f"<hotplug call {hook!r}>", "exec"), namespace)
    make: Callable[..., Callable[..., Any]] = namespace["make"]
    return make


def _counted(function: str, meter: str, impl: str) -> str:
    return (
        f"({function} if next({meter}.count) < {meter}.due else {meter}.timed({impl}, {function}))"
    )


def _indent(lines: list[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]
