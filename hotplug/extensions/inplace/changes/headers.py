"""Runs one `def` or `import` statement of a new version, apart from the rest of its module."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from hotplug.base import reports
from hotplug.base.errors import LoadError
from hotplug.extensions.inplace import codes, live
from hotplug.extensions.inplace.live import Namespace
from hotplug.extensions.inplace.outline import Function, Item, dotted
from hotplug.extensions.inplace.plan import PatchPlan
from hotplug.patching.attributes import is_a

_PLAIN_DECORATORS = {
    "builtins": ("property", "staticmethod", "classmethod"),
    "contextlib": ("contextmanager", "asynccontextmanager"),
    "functools": ("cache", "lru_cache", "cached_property"),
    "typing": ("final", "override", "no_type_check"),
}
"""These register a function nowhere, and keep nothing of its signature."""


@contextlib.contextmanager
def reporting_errors(plan: PatchPlan, item: Item) -> Iterator[None]:
    """Turn an exception of the program's code into the problem of this save."""
    try:
        yield
    except LoadError:
        raise
    except (Exception, SystemExit) as error:
        raise LoadError(plan.new.problem("exception", item.line, reports.summary(error))) from None


def owner_of(item: Item, namespace: Namespace) -> type | None:
    """Return the class that a method is written in, if its name still leads to it."""
    names = [each.name for each in item.context.classes]
    found = live.resolve(namespace, names)
    return found if is_a(found, type) and found.__qualname__ == ".".join(names) else None


def visible_names(plan: PatchPlan, item: Item, namespace: Namespace) -> Namespace:
    """Return the names, besides the module's own, that an item's header can refer to."""
    owner = owner_of(item, namespace)
    return plan.bound_in(namespace) | (dict(vars(owner)) if owner else {})


def run_import(plan: PatchPlan, item: Item, namespace: Namespace) -> Any:
    """Return what an import gives, once the other files of the same save are patched too."""
    if isinstance(node := item.node, ast.ImportFrom):
        exporter = live.imported_namespace("." * node.level + (node.module or ""), namespace)
        if exporter and node.names[0].name in (planned := plan.bound_in(exporter)):
            return planned[node.names[0].name]
    names: Namespace = {}
    exec(compile(ast.Module([item.node], []), plan.new.path, "exec"), namespace, names)
    return names[item.name]


def make_function(
    plan: PatchPlan, item: Item, node: Function, namespace: Namespace
) -> FunctionType:
    """Run a `def` without its decorators, as if it stood in the place of `item`."""
    statement: Any = copy.copy(node)
    statement.decorator_list = []
    if item.context.classes:  # A class gives private names their prefix, and `super()` its cell.
        (holder,) = ast.parse(f"class {item.context.classes[-1].name}: pass").body
        vars(holder)["body"] = [statement]
        statement = holder
    flags = plan.new.code.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.Module([statement], []), plan.new.path, "exec", flags, dont_inherit=True)
    names = visible_names(plan, item, namespace)
    exec(codes.children(code)[0] if item.context.classes else code, namespace, names)
    if "__classcell__" in names:
        names["__classcell__"].cell_contents = owner_of(item, namespace)
    function: FunctionType = names[stored_name(item)]
    function.__qualname__ = item.qualname
    return function


def stored_name(item: Item) -> str:
    """Return an item's name as its namespace has it. A class adds a prefix to a private one."""
    if item.context.classes and item.name.startswith("__") and not item.name.endswith("__"):
        return f"_{item.context.classes[-1].name.lstrip('_')}{item.name}"
    return item.name


def unknown_decorator(plan: PatchPlan, item: Item, namespace: Namespace) -> ast.expr | None:
    """Return the first of an item's decorators that may do more than wrap it."""
    names = namespace | plan.bound_in(namespace)
    for decorator in item.node.decorator_list:
        parts = dotted(getattr(decorator, "func", decorator))
        if parts not in ((item.name, "setter"), (item.name, "deleter")):
            value = live.resolve(names, parts)
            is_named = type(value) is FunctionType or type(value) is type
            if not (is_named and value.__name__ in _PLAIN_DECORATORS.get(value.__module__, ())):
                return decorator  # type: ignore[no-any-return]
    return None
