"""A caller: the function that users hold, which passes each call on to the current commit.

Its one free variable is the registry's cell, which holds the current table. A call reads its
entry from that table once, and keeps it in a local until it returns. The entry holds the tokens
of the generations that it can reach, which is how the host learns that they have drained. The
`finally` matters: a stored exception keeps the frame, and would keep the entry with it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from hotplug.hooks.model.params import Kind, Params, declaration
from hotplug.hooks.model.spec import Spec
from hotplug.patching import layers

FILENAME = "<hotplug hook point>"
HOOK_NAME = "hotplug_hook"
"""This attribute of a caller has its hook point's name."""
_TEMPLATE = """\
def outer(_hotplug_table):
    {async_}def caller({declaration}):
        _hotplug_entry = {lookup}
        try:
            return {await_}_hotplug_entry[0]({names})
        finally:
            del _hotplug_entry
        _hotplug_table  # never reached; every caller has this one free variable
    return caller
"""


def new_caller(cell: CellType, is_async: bool) -> FunctionType:
    """Make a caller that has yet to be bound."""
    return FunctionType(_code((), is_async, "None"), {"__name__": __name__}, closure=(cell,))


def bind_to_table(caller: FunctionType, spec: Spec, index: int) -> None:
    _bind(caller, spec, f"_hotplug_table[{index}]")
    caller.__globals__.pop("_hotplug_lookup", None)


def bind_to_lookup(caller: FunctionType, spec: Spec, lookup: Callable[..., object]) -> None:
    """Make `caller` get its entry from `lookup(*arguments)` instead of the table."""
    caller.__globals__["_hotplug_lookup"] = lookup
    _bind(caller, spec, f"_hotplug_lookup({', '.join(spec.slot[1])})")


def _bind(caller: FunctionType, spec: Spec, lookup: str) -> None:
    assert spec.body is not None
    functools.update_wrapper(caller, spec.body)
    setattr(caller, HOOK_NAME, spec.name)
    code = _code(spec.params, spec.is_async, lookup)
    code = code.replace(co_name=caller.__name__, co_qualname=caller.__qualname__)
    optional = [param for param in spec.params if param.optional]
    defaults = tuple(spec.defaults[p.name] for p in optional if p.kind < Kind.STAR)
    keywords: Any = {p.name: spec.defaults[p.name] for p in optional if p.kind is Kind.KEYWORD}
    layers.set_code(caller, code)
    caller.__defaults__ = defaults or None
    caller.__kwdefaults__ = keywords or None
    layers.share_defaults(caller)


@functools.lru_cache(maxsize=512)
def _code(params: Params, is_async: bool, lookup: str) -> CodeType:
    source = _TEMPLATE.format(
        async_="async " * is_async,
        await_="await " * is_async,
        declaration=declaration(params),
        names=", ".join(param.name for param in params),
        lookup=lookup,
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, FILENAME, "exec"), namespace)
    code: CodeType = namespace["outer"](None).__code__
    return code
