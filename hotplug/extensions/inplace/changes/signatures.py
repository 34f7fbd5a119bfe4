"""Plans a function's new defaults, annotations and docstring, unless others have a copy of them."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from hotplug.base import paths
from hotplug.extensions.inplace import codes, live
from hotplug.extensions.inplace.changes import headers
from hotplug.extensions.inplace.codes import Pair
from hotplug.extensions.inplace.comparison import ItemPair
from hotplug.extensions.inplace.dependents import Definition
from hotplug.extensions.inplace.outline import Function, does_nothing, dump
from hotplug.extensions.inplace.plan import PatchPlan
from hotplug.patching import attributes, layers


def differ(match: ItemPair) -> bool:
    return _header(match.old.node) != _header(match.new.node)


def plan(plan: PatchPlan, pair: Pair, match: ItemPair, functions: list[FunctionType]) -> None:
    """Add what a changed function needs besides its code."""
    old, new = match.old.node, match.new.node
    changes_kind = bool(pair.new and (pair.old.co_flags ^ pair.new.co_flags) & layers.KINDS)
    changes_calls = changes_kind or bool(pair.new and _parameters_differ(pair.old, pair.new))
    changes_doc = ast.get_docstring(old, clean=False) != ast.get_docstring(new, clean=False)
    for function in functions:
        if changes_calls:
            _check_decorators(plan, match, function, changes_kind)
        if changes_calls or differ(match):
            _check_holders(plan, match, function)
        elif _is_empty(old) != _is_empty(new) and new.decorator_list:
            _check_hook_point(plan, match, function)
        if differ(match) or changes_doc:
            with headers.reporting_errors(plan, match.new):
                _plan_attributes(plan, match, function)
    if differ(match):
        plan.changed.append(Definition(plan.file, match.new.qualname))
        plan.names.append(match.new.qualname)
    if (
        changes_doc
        and functions
        and headers.unknown_decorator(plan, match.new, plan.file.namespaces[0])
    ):
        plan.notes.append(
            f"if a decorator of {match.new.qualname}() has copied its docstring, as for a help "
            "text, that copy changes at the next restart"
        )


def _header(node: Function) -> object:
    return dump([node.args, node.returns, getattr(node, "type_params", [])])


def _parameters_differ(old: Any, new: Any) -> bool:
    return codes.parameters(old) != codes.parameters(new)


def _is_empty(node: Function) -> bool:
    return all(map(does_nothing, node.body))


def _check_decorators(
    plan: PatchPlan, match: ItemPair, function: FunctionType, is_kind: bool
) -> None:
    name, line = match.new.qualname, match.new.node.lineno
    if decorator := headers.unknown_decorator(plan, match.new, function.__globals__):
        why = f"the signature of {name}() has changed, and @{ast.unparse(decorator)} has seen it"
        raise plan.new.refusal(line, why)
    if is_kind and layers.is_trampoline(function.__code__):
        why = f"{name}() has become another kind of function, while it is wrapped or traced"
        raise plan.new.refusal(line, why)


def _check_holders(plan: PatchPlan, match: ItemPair, function: FunctionType) -> None:
    """Refuse if a library holds the function. It may have read the signature, as for a route."""
    start: list[object] = [function]
    if match.new.name == "__init__":
        start.append(headers.owner_of(match.new, function.__globals__) or function)
    for holder in live.holders(start):
        if _has_read_signature(holder, plan):
            kind = f"{live.module_of(holder).partition('.')[0]}'s {type(holder).__name__}"
            user = "a decorator" if type(holder) is FunctionType else kind
            why = f"the signature of {match.new.qualname}() has changed, and {user} has read it"
            raise plan.new.refusal(match.new.node.lineno, why)
    if live.is_heap_frozen() and match.new.node.decorator_list:
        why = (
            f"the signature of {match.new.qualname}() has changed, and gc.freeze() hides its users"
        )
        raise plan.new.refusal(match.new.node.lineno, why)


def _check_hook_point(plan: PatchPlan, match: ItemPair, function: FunctionType) -> None:
    """Refuse to give a hook point its first body, or to take it away: that changes its calls."""
    value = live.resolve(function.__globals__, match.new.qualname.split("."))
    if type(value) is FunctionType and paths.is_machinery(layers.original_code(value).co_filename):
        why = f"the hook point {match.new.name}() has gained or lost its default body"
        raise plan.new.refusal(match.new.line, why)


def _has_read_signature(holder: Any, plan: PatchPlan) -> bool:
    if type(holder) is FunctionType:
        contents = (each for cell in holder.__closure__ or () for each in _contents(cell))
        return any(type(each) is inspect.Signature for each in contents)
    name = live.module_of(holder)
    if name.startswith("hotplug."):
        return name.startswith("hotplug.hooks.")
    path = attributes.namespace_of(sys.modules.get(name)).get("__file__") or ""
    is_own = any(file.path == path for file in plan.files)
    return paths.is_library(path) and not paths.in_stdlib(path) and not is_own


def _contents(cell: Any) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _plan_attributes(plan: PatchPlan, match: ItemPair, function: FunctionType) -> None:
    """Evaluate only the defaults that have changed. Another may be a list that is in use."""
    node, kept = _without_kept_defaults(match, function)
    made = headers.make_function(plan, match.new, node, function.__globals__)
    if differ(match):
        values = _defaults(made) | kept
        names = made.__code__.co_varnames[: made.__code__.co_argcount]
        plan.set(function, "__defaults__", tuple(values[n] for n in names if n in values) or None)
        plan.set(
            function, "__kwdefaults__", {n: values[n] for n in made.__kwdefaults__ or ()} or None
        )
    annotations = "__annotate__" if getattr(made, "__annotate__", None) else "__annotations__"
    wrappers = live.unwrapped(live.resolve(function.__globals__, match.new.qualname.split(".")))
    is_inside = any(function is each for each in wrappers)
    for each in wrappers if is_inside else [function]:
        if type(each) is FunctionType and differ(match):
            plan.set(each, annotations, getattr(made, annotations))
        if _has_copied_doc(each, function):
            plan.set(each, "__doc__", made.__doc__)


def _has_copied_doc(wrapper: Any, function: FunctionType) -> bool:
    kinds = (FunctionType, property, staticmethod, classmethod, functools.cached_property)
    return (
        type(wrapper) in kinds or live.is_cache(wrapper)
    ) and wrapper.__doc__ == function.__doc__


def _without_kept_defaults(
    match: ItemPair, function: FunctionType
) -> tuple[Function, dict[str, Any]]:
    """Return the new `def` with `None` for each unchanged default, and the values of those."""
    node = copy.copy(match.new.node)
    node.args = copy.deepcopy(node.args)
    before = {name: dump(values[index]) for name, values, index in _written(match.old.node.args)}
    current, kept = _defaults(function), {}
    for name, values, index in _written(node.args):
        if name in current and before.get(name) == dump(values[index]):
            kept[name] = current[name]
            values[index] = ast.copy_location(ast.Constant(None), values[index])
    return node, kept


def _written(arguments: ast.arguments) -> Iterator[tuple[str, list[Any], int]]:
    """Yield each parameter that has a default, and where the tree keeps that."""
    positional = [*arguments.posonlyargs, *arguments.args]
    for index, each in enumerate(positional[len(positional) - len(arguments.defaults) :]):
        yield each.arg, arguments.defaults, index
    for index, each in enumerate(arguments.kwonlyargs):
        if arguments.kw_defaults[index]:
            yield each.arg, arguments.kw_defaults, index


def _defaults(function: FunctionType) -> dict[str, Any]:
    code = layers.original_code(function)
    names, values = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    return dict(zip(names[::-1], values[::-1], strict=False)) | (function.__kwdefaults__ or {})
