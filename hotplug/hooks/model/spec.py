"""Checks the declaration of a hook point, and describes it as a `Spec`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from hotplug.base.errors import UsageError
from hotplug.hooks.model.params import (
    Kind,
    Param,
    Params,
    declaration,
    defaults_of,
    innermost,
    params_of,
)

Errors = Literal["isolate", "raise"]
Slot = tuple[str, tuple[str, ...], bool]
"""A hook point's name and calling convention. Each has a fixed place in every commit's table."""


class Spec(NamedTuple):
    """One declaration of a hook point. It is immutable: declaring again makes a new one."""

    name: str
    params: Params
    is_async: bool
    firstresult: bool
    historic: bool
    errors: Errors
    module: str | None
    """The module that declared it; `None` once that module's plugin has withdrawn it."""
    body: Callable[..., Any] | None
    defaults: dict[str, Any]
    file: str
    line: int
    workload: Callable[..., Any] | None = None
    same: Callable[[Any, Any], object] | None = None
    digest: str = ""
    """The digest of the body's source. It is set only if the hook point has a `workload`."""
    required: bool = False
    """A required hook point fails closed: a call that no plugin implements raises."""
    pure: bool = False
    """Whether calls have no side effects, so that one may be run twice."""
    timeout: float | None = None
    concurrent: bool = False

    @property
    def slot(self) -> Slot:
        return self.name, tuple(param.name for param in self.params), self.is_async

    @property
    def home(self) -> str | None:
        """The module that declared it, and for a method the class."""
        outer = getattr(self.body, "__qualname__", "").rpartition(".")[0]
        return self.module if not outer or outer.endswith("<locals>") else f"{self.module}.{outer}"

    @property
    def is_remote(self) -> bool:
        """Whether only another process has declared it. Here it serves to check plugins."""
        return self.body is None and self.module is not None

    @property
    def signature(self) -> str:
        return f"{self.name}({declaration(self.params)})"

    def withdrawn(self) -> Spec:
        """The spec for after its plugin unloads. Calls still work, but nothing keeps the plugin."""
        return self._replace(module=None, body=None, defaults={}, workload=None, same=None)


def describe(
    function: Callable[..., Any],
    name: str | None,
    firstresult: bool,
    historic: bool,
    errors: Errors | None,
) -> Spec:
    """Check a declaration, and fill in what it leaves out."""
    if not callable(function) or isinstance(function, type | staticmethod):
        raise UsageError(
            f"@hookpoint goes directly on a function, not on {function!r}; "
            "options are keywords, as in @hookpoint(name='greet')"
        )
    name = getattr(function, "__name__", None) if name is None else name
    if not name or not isinstance(name, str):
        raise UsageError(f"the hook point {function!r} needs a name; pass name='...'")
    if errors not in (None, "isolate", "raise"):
        raise UsageError(
            f"hook point {name!r}: errors must be 'isolate' or 'raise', not {errors!r}"
        )
    if firstresult and historic:
        raise UsageError(
            f"hook point {name!r} cannot be both firstresult and historic: "
            "a replay has no caller to take the result; drop one of the two"
        )
    inner = innermost(function)
    code = getattr(inner, "__code__", None)
    return Spec(
        name=name,
        params=params_of(function),
        is_async=inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inner),
        firstresult=firstresult,
        historic=historic,
        errors=errors or ("raise" if firstresult else "isolate"),
        module=getattr(function, "__module__", None) or "?",
        body=function,
        defaults=defaults_of(function),
        file=code.co_filename if code else "?",
        line=code.co_firstlineno if code else 0,
    )


def with_call_options(spec: Spec, pure: bool, timeout: float | None, concurrent: bool) -> Spec:
    """Check the options that say how implementations may be run, and add them."""
    who = f"hook point {spec.name!r}"
    for name, value in (("pure", pure), ("concurrent", concurrent)):
        if not isinstance(value, bool):
            raise UsageError(f"{who}: {name} must be True or False, not {value!r}")
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and timeout > 0):
        raise UsageError(f"{who}: timeout must be a number of seconds above 0, not {timeout!r}")
    if concurrent and not spec.is_async:
        raise UsageError(f"{who}: concurrent=True is for async hook points; write `async def`")
    timeout = timeout if timeout and timeout < math.inf else None
    return spec._replace(pure=pure, timeout=timeout, concurrent=concurrent)


def tunable(
    spec: Spec, workload: Callable[..., Any] | None, same: Callable[[Any, Any], object] | None
) -> Spec:
    """Check the options that make a hook point's implementations compete, and add them."""
    who = f"hook point {spec.name!r}"
    if same is not None and not _accepts(same, (Param("a", Kind.EITHER), Param("b", Kind.EITHER))):
        raise UsageError(f"{who}: same= must be a plain function of two results")
    if workload is None:
        if same is not None and not spec.pure:
            raise UsageError(
                f"{who}: same= is only used in tuning and in shadow trials; "
                "add workload= or pure=True, or drop it"
            )
        return spec._replace(same=same)
    if not spec.firstresult:
        raise UsageError(f"{who}: with workload= one strategy answers; add firstresult=True")
    if not _accepts(workload, spec.params):
        raise UsageError(
            f"{who}: workload= must be a plain function of the same arguments, "
            f"as in `lambda {declaration(spec.params)}: ...`"
        )
    from hotplug.hooks.model.source_digest import digest

    assert spec.body is not None
    return spec._replace(workload=workload, same=same, pure=True, digest=digest(spec.body))


def _accepts(function: Callable[..., Any], params: Params) -> bool:
    """Whether `function` takes all of `params`: by position, unless they are keyword-only."""
    if not callable(function) or inspect.iscoroutinefunction(function):
        return False
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return True  # A C function may have no signature to check.
    spread = any(param.kind in (Kind.STAR, Kind.STARS) for param in params)
    try:
        (signature.bind_partial if spread else signature.bind)(
            *[param for param in params if param.kind < Kind.STAR],
            **{param.name: param for param in params if param.kind is Kind.KEYWORD},
        )
    except TypeError:
        return False
    return True
