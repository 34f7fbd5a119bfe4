"""Finds the functions that remember results, in places that a patch cannot empty."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator

from hotplug.extensions.inplace import live
from hotplug.extensions.inplace.dependents import Definition, Dependents
from hotplug.extensions.inplace.modules import mentioning
from hotplug.extensions.inplace.outline import Function, dotted, dump
from hotplug.extensions.inplace.plan import PatchPlan
from hotplug.extensions.inplace.source import FileVersion
from hotplug.extensions.inplace.usage import local_names
from hotplug.patching import attributes
from hotplug.patching.attributes import is_a

_SIGNS = ("cache", "memo")
"""A decorator that has one of these in its name is taken for a cache."""
_CAPTURES = (
    *(("jit", "script"), ("jit", "trace"), ("trace_module",), ("symbolic_trace",)),
    *(("export", "export"), ("cuda", "graph"), ("make_graphed_callables",)),
)
"""These functions of torch record what a model does. `torch.compile` notices new code itself."""
_HTTP_HEADERS = ("never_cache", "no_cache", "nocache", "cache_control")


def kept_results(plan: PatchPlan, callers: Dependents) -> Iterator[str]:
    """Describe each place that may still hold a result of the code that a plan has replaced."""
    for definition in callers.functions:
        if source := definition.file.serving:
            for name, node in _functions(source):
                if name == definition.qualname and (place := _memo(definition, node)):
                    yield f"{name}() keeps its result in {place}"
    methods = filter(_is_method, callers.functions)
    for method in {each.qualname.rpartition(".")[2] for each in methods}:
        yield from _callers_through_variables(plan, method, callers)


def captured_models(plan: PatchPlan, callers: Dependents) -> Iterator[str]:
    """Describe each call that may have turned the old code into a graph of its own."""
    base = live.resolve(attributes.namespace_of(sys.modules.get("torch.nn")), ["Module"])
    if not is_a(base, type) or not any(_is_method_of(each, base) for each in callers.functions):
        return
    for *scopes, name in _CAPTURES:
        for _, source in mentioning(plan.files, name):
            for use in source.usage.of(name):
                if use.is_call and use.parts[-1 - len(scopes) : -1] == tuple(scopes):
                    yield f"{'.'.join(use.parts)}() at {source.place(use.line)}"


def _is_method_of(definition: Definition, base: type) -> bool:
    scopes = definition.qualname.split(".")[:-1]
    owners = (live.resolve(namespace, scopes) for namespace in definition.file.namespaces)
    return any(is_a(owner, type) and base in owner.__mro__ for owner in owners)


def _callers_through_variables(plan: PatchPlan, method: str, known: Dependents) -> Iterator[str]:
    """Find caches round a call such as `cart.total()`. Only the method's name says what it runs."""
    for file, source in mentioning(plan.files, f".{method}"):
        if not any(sign.encode() in source.data.lower() for sign in _SIGNS):
            continue  # This spares parsing it.
        for name, node in _functions(source):
            definition = Definition(file, name)
            if definition not in known.functions and _uses_attribute(node, method):
                is_cached = any(map(live.is_cache, definition.values()))
                if place := "its cache" if is_cached else _memo(definition, node):
                    yield f"{name}() uses .{method} and keeps its result in {place}"


def _functions(source: FileVersion) -> Iterator[tuple[str, Function]]:
    items = source.outline.items.values()
    return ((item.qualname, item.node) for item in items if item.kind == "function")


def _is_method(definition: Definition) -> bool:
    *scopes, name = definition.qualname.split(".")
    return bool(scopes) and scopes[-1] != "<locals>" and not name.endswith("__")


def _uses_attribute(function: Function, name: str) -> bool:
    return any(isinstance(n, ast.Attribute) and n.attr == name for n in ast.walk(function))


def _memo(definition: Definition, function: Function) -> str | None:
    """Name where a function remembers its result, unless that is a `functools.cache`."""
    for decorator in function.decorator_list:
        name = ".".join(dotted(getattr(decorator, "func", decorator)))
        if name.endswith("cached_property"):
            return f"self.{function.name}"
        is_caching = any(sign in name.lower() for sign in _SIGNS)
        is_caching &= not name.endswith(_HTTP_HEADERS)
        if is_caching and not any(map(live.is_cache, definition.values())):
            return f"the cache of @{name}"
    nodes = list(ast.walk(function))
    names = _tested_and_returned(nodes) | _filled_on_demand(nodes)
    local = local_names(function) - {"self", "cls"} if names else set()
    return min((".".join(name) for name in names if name and name[0] not in local), default=None)


def _tested_and_returned(nodes: list[ast.AST]) -> set[tuple[str, ...]]:
    """Return the names that some code tests, assigns and returns."""
    tests = (part for node in nodes if isinstance(node, ast.If) for part in ast.walk(node.test))
    returned = (node.value for node in nodes if isinstance(node, ast.Return) and node.value)
    groups = (tests, _assigned(nodes), returned)
    return set.intersection(*(set(map(_container, each)) for each in groups))


def _filled_on_demand(nodes: list[ast.AST]) -> set[tuple[str, ...]]:
    """Return the tables in which some code looks a key up, and also stores it."""
    if not any(isinstance(node, ast.Return) and node.value for node in nodes):
        return set()
    looked_up = set()
    for node in nodes:
        if isinstance(node, ast.Try):
            parts = (part for statement in node.body for part in ast.walk(statement))
            reads = (p for p in parts if isinstance(p, ast.Subscript) and type(p.ctx) is ast.Load)
            looked_up |= {(dotted(each.value), dump(each.slice)) for each in reads}
        elif isinstance(node, ast.Call) and (name := dotted(node.func))[-1:] == ("get",):
            looked_up |= {(name[:-1], dump(node.args[0]))} if len(node.args) == 1 else set()
    stores = (each for each in _assigned(nodes) if isinstance(each, ast.Subscript))
    return {name for name, _ in looked_up & {(dotted(s.value), dump(s.slice)) for s in stores}}


def _assigned(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    return (each for node in nodes if isinstance(node, ast.Assign) for each in node.targets)


def _container(node: ast.AST) -> tuple[str, ...]:
    return dotted(node.value if isinstance(node, ast.Subscript) else node)
