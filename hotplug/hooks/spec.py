"""One declaration of a hook point."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from hotplug.base.problems import UsageError
from hotplug.hooks.params import Params, declaration, defaults_of, innermost, params_of

Errors = Literal["isolate", "raise"]
Slot = tuple[str, tuple[str, ...], bool]
"""A hook point's name and calling convention. Each has a fixed place in every commit's table."""


class Spec(NamedTuple):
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

    @property
    def slot(self) -> Slot:
        return self.name, tuple(param.name for param in self.params), self.is_async

    @property
    def signature(self) -> str:
        return f"{self.name}({declaration(self.params)})"

    def withdrawn(self) -> Spec:
        """What stays when the declaring plugin goes: callable, but holding nothing of it."""
        return self._replace(module=None, body=None, defaults={}, workload=None)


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
