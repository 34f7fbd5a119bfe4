"""What a module does when it is imported, as a list of items that two versions can compare.

Function bodies, line numbers and comments are no part of an item's key. So two versions have the
same keys exactly when their top-level code differs in nothing but signatures, constants and
docstrings.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
Kind = Literal["function", "class", "import", "constant", "docstring", "block", "statement"]
Key = tuple[Any, ...]

_BODIES = ("body", "handlers", "orelse", "finalbody", "cases")
_LITERAL_PARTS = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.UnaryOp, ast.BinOp),
    *(ast.operator, ast.unaryop, ast.Load),
)


class Context(NamedTuple):
    """Where a statement stands."""

    parents: Key = ()
    classes: tuple[ast.ClassDef, ...] = ()
    is_conditional: bool = False
    loop_end: int = 0
    """The last line of the outermost loop round it, or 0."""


class Item(NamedTuple):
    """One statement of a module or class. An import has an item for each name."""

    kind: Kind
    name: str
    node: Any
    context: Context

    @property
    def line(self) -> int:
        return first_line(self.node)

    @property
    def qualname(self) -> str:
        return ".".join([*(each.name for each in self.context.classes), self.name])


class Outline:
    """The items of one version of a module, by key and in order."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.items: dict[Key, Item] = {}
        self._seen: Counter[Key] = Counter()
        self._add_scope(tree, Context())

    def key_at(self, line: int) -> Key | None:
        """Return the key of the last item that begins at or before a line."""
        return next((key for key, item in reversed(self.items.items()) if item.line <= line), None)

    def count(self, qualname: str) -> int:
        """Return how many items define a name."""
        return sum(item.qualname == qualname for item in self.items.values())

    def _add(self, item: Item, *details: object) -> Key:
        key = (item.context.parents, item.kind, item.name, details)
        self._seen[key] += 1
        self.items[numbered := (*key, self._seen[key])] = item
        return numbered

    def _add_scope(self, node: ast.Module | ast.ClassDef, context: Context) -> None:
        self._add(Item("docstring", "__doc__", node, context))
        for statement in node.body:
            self._add_statement(statement, context)

    def _add_statement(self, node: Any, context: Context) -> None:
        if does_nothing(node):
            return
        if isinstance(node, Function):
            if not any(dotted(each)[-1:] == ("overload",) for each in node.decorator_list):
                self._add(Item("function", node.name, node, context), dump(node.decorator_list))
        elif isinstance(node, ast.ClassDef):
            key = self._add(Item("class", node.name, node, context), _header(node))
            self._add_scope(node, context._replace(parents=key, classes=(*context.classes, node)))
        elif isinstance(node, ast.Import | ast.ImportFrom) and not context.classes:
            for single in _split_import(node):
                self._add(
                    Item("import", bound_name(single.names[0]), single, context), dump(single)
                )
        elif not context.parents and (name := _constant_name(node)):
            annotation = dump(getattr(node, "annotation", None))
            self._add(Item("constant", name, node, context), annotation)
        elif any(hasattr(node, field) for field in _BODIES):
            self._add_block(node, context)
        else:
            self._add(Item("statement", "", node, context), dump(node))

    def _add_block(self, node: Any, context: Context) -> None:
        fields = [field for field in _BODIES if hasattr(node, field)]
        if isinstance(node, ast.If) and dotted(node.test)[-1:] == ("TYPE_CHECKING",):
            fields = ["orelse"]  # Only a type checker runs the other branch.
            if not node.orelse:
                return
        key = self._add(Item("block", "", node, context), _header(node))
        if isinstance(node, ast.For | ast.While) and not context.loop_end:
            context = context._replace(loop_end=node.end_lineno or 0)
        for field in fields:
            inside = context._replace(parents=(key, field), is_conditional=True)
            for statement in getattr(node, field):
                self._add_statement(statement, inside)


def dump(node: object) -> object:
    """Return a value that is equal for trees that differ only in their layout."""
    if isinstance(node, list):
        return tuple(map(dump, node))
    return ast.dump(node) if isinstance(node, ast.AST) else node


def dotted(node: ast.AST) -> tuple[str, ...]:
    """Return the parts of a name such as `a.b.c`, or nothing for any other expression."""
    if isinstance(node, ast.Attribute) and (base := dotted(node.value)):
        return (*base, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


def first_line(node: Any) -> int:
    """Return where a statement begins. For a function, that is its code's `co_firstlineno`."""
    first = next(iter(getattr(node, "decorator_list", ())), getattr(node, "pattern", node))
    return getattr(first, "lineno", 1)


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def does_nothing(node: ast.AST) -> bool:
    is_bare_value = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_bare_value or isinstance(node, ast.Pass)


def _header(node: ast.AST) -> object:
    fields = [dump(value) for name, value in ast.iter_fields(node) if name not in _BODIES]
    return type(node), *fields


def _split_import(node: ast.Import | ast.ImportFrom) -> Iterator[ast.Import | ast.ImportFrom]:
    for alias in node.names:
        if isinstance(node, ast.Import):
            yield ast.copy_location(ast.Import([alias]), alias)
        else:
            yield ast.copy_location(ast.ImportFrom(node.module, [alias], node.level), alias)


def _constant_name(node: ast.AST) -> str | None:
    """Return the name, if this is `NAME = literal`. Arithmetic on literals counts as one."""
    if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
        return None
    target, *others = node.targets if isinstance(node, ast.Assign) else [node.target]
    is_literal = all(isinstance(part, _LITERAL_PARTS) for part in ast.walk(node.value))
    return target.id if is_literal and not others and isinstance(target, ast.Name) else None
