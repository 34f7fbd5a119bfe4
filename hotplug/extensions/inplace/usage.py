"""Where a module reads, calls and binds each name, as far as its text tells."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from hotplug.extensions.inplace.outline import Function, bound_name, dotted

_CALL_THEIR_ARGUMENTS = {"map", "filter", "sorted", "sort", "min", "max", "reduce", "sub"}


class Position(NamedTuple):
    """Which code a name stands in."""

    owner: str = ""
    """The qualified name of the function, or nothing for top-level code."""
    prefix: str = ""
    """What the qualified names of the functions that are defined here begin with."""
    owner_class: str = ""
    local_names: frozenset[str] = frozenset()
    ends_at: int = 0
    """Top-level code has finished with this place once it is past this line."""
    is_in_loop: bool = False
    is_main_only: bool = False
    """Whether it is under `if __name__ == "__main__":`."""


class Use(NamedTuple):
    """One place that reads a name such as `RATE` or `config.RATE`."""

    parts: tuple[str, ...]
    line: int
    is_call: bool
    position: Position


class FromImport(NamedTuple):
    """One name of a top-level `from module import name as alias`."""

    module: str
    """It has its leading dots."""
    name: str
    alias: str
    line: int


class Usage:
    """The uses of names in one version of a module."""

    def __init__(self, tree: ast.Module) -> None:
        self.uses: dict[str, list[Use]] = defaultdict(list)
        """They are listed under the last part of their name."""
        self.bindings: Counter[str] = Counter()
        """How often top-level code, outside classes, binds each name."""
        self.imports: list[FromImport] = []
        self._visit_all(tree.body, Position())

    def of(self, name: str) -> list[Use]:
        """Return the uses of a name, and of any alias under which it is imported."""
        aliases = {each.alias for each in self.imports if each.name == name}
        return [use for alias in sorted({name, *aliases}) for use in self.uses.get(alias, ())]

    def top_level_read(self, name: str) -> Use | None:
        uses = self.uses.get(name, ())
        return next((use for use in uses if use.parts == (name,) and not use.position.owner), None)

    def _visit_all(self, nodes: Iterable[ast.AST], at: Position, is_call: bool = False) -> None:
        for node in nodes:
            self._visit(node, at, is_call)

    def _visit(self, node: ast.AST, at: Position, is_call: bool = False) -> None:
        if isinstance(node, ast.stmt) and not (at.owner or at.is_in_loop):
            is_loop = isinstance(node, ast.For | ast.While)
            at = at._replace(ends_at=node.end_lineno or 0, is_in_loop=is_loop)
        if isinstance(node, Function):
            self._visit_function(node, at)
        elif isinstance(node, ast.ClassDef):
            self._visit_class(node, at)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self._visit_import(node, at)
        elif isinstance(node, ast.Call):
            self._visit_call(node, at)
        elif isinstance(node, ast.If) and _is_main_guard(node.test):
            self._visit_all(node.body, at._replace(is_main_only=True))
            self._visit_all(node.orelse, at)
        else:
            self._note(node, at, is_call)
            self._visit_all(ast.iter_child_nodes(node), at)

    def _note(self, node: ast.AST, at: Position, is_call: bool) -> None:
        if not isinstance(node, ast.Name | ast.Attribute) or not (parts := dotted(node)):
            return
        if isinstance(node.ctx, ast.Load):
            if parts[0] not in at.local_names or parts[0] in ("self", "cls"):
                self.uses[parts[-1]].append(Use(parts, node.lineno, is_call, at))
        elif isinstance(node, ast.Name):
            self._bind(node.id, at)

    def _bind(self, name: str, at: Position) -> None:
        if not at.prefix:
            self.bindings[name] += 1

    def _visit_function(self, node: Function, at: Position) -> None:
        self._bind(node.name, at)
        self._visit_all(node.decorator_list, at, is_call=True)
        self._visit_all(filter(None, [node.args, node.returns]), at)
        owner, names = at.prefix + node.name, at.local_names | local_names(node)
        inside = at._replace(owner=owner, prefix=f"{owner}.<locals>.", local_names=names)
        self._visit_all(node.body, inside)

    def _visit_class(self, node: ast.ClassDef, at: Position) -> None:
        self._bind(node.name, at)
        self._visit_all([*node.decorator_list, *(k.value for k in node.keywords)], at, is_call=True)
        self._visit_all(node.bases, at)
        name = at.prefix + node.name
        self._visit_all(node.body, at._replace(prefix=f"{name}.", owner_class=name))

    def _visit_import(self, node: ast.Import | ast.ImportFrom, at: Position) -> None:
        for alias in node.names:
            self._bind(bound_name(alias), at)
            if isinstance(node, ast.ImportFrom) and not at.prefix:
                module = "." * node.level + (node.module or "")
                self.imports.append(FromImport(module, alias.name, bound_name(alias), node.lineno))

    def _visit_call(self, node: ast.Call, at: Position) -> None:
        self._visit(node.func, at, is_call=True)
        callee = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        self._visit_all(arguments, at, is_call=callee in _CALL_THEIR_ARGUMENTS)


def local_names(function: Function) -> set[str]:
    """Return a function's parameters and what its own statements assign."""
    names = {node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)}
    declared_global: set[str] = set()
    pending: list[ast.AST] = list(function.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Global):
            declared_global.update(node.names)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif not isinstance(node, Function | ast.ClassDef | ast.comprehension):
            pending += ast.iter_child_nodes(node)
    return names - declared_global


def _is_main_guard(test: ast.expr) -> bool:
    if not isinstance(test, ast.Compare) or dotted(test.left) != ("__name__",):
        return False
    return isinstance(test.ops[0], ast.Eq) and ast.unparse(test.comparators[0]) == "'__main__'"
