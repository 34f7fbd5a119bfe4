"""Copies a hook point's annotations from its source, with the imports that they need.

No code is run. An annotation is left out if a plugin could not import one of its names.
"""

from __future__ import annotations

import ast
import builtins
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
_UNREADABLE = (OSError, SyntaxError, ValueError, RecursionError)


class NeededImport(NamedTuple):
    """One import statement for one name."""

    module: str
    statement: str


class Annotator:
    """Writes the signatures of one new plugin, and collects their imports."""

    def __init__(self, taken: set[str]) -> None:
        self._names: dict[str, set[NeededImport]] = {name: set() for name in taken}

    def signature(self, parameters: str, source: dict[str, Any] | None) -> str:
        """Return `(parameters) -> result`. `source` has the declaration's file, name and line."""
        found = _declaration(source) if source else None
        if found is None:
            return f"({parameters})"
        function, bindings = found
        declared = {each.arg: each.annotation for each in _parameters(function.args)}
        written = ast.parse(f"def _({parameters}): ...").body[0]
        assert isinstance(written, ast.FunctionDef)
        for parameter in _parameters(written.args):
            parameter.annotation = self._usable(declared.get(parameter.arg), bindings)
        result = self._usable(function.returns, bindings)
        return f"({ast.unparse(written.args)})" + (f" -> {_or_none(result)}" if result else "")

    def imports(self) -> tuple[list[str], list[str]]:
        """Return the statements that import the standard library, and those for type checkers."""
        found = {each for imports in self._names.values() for each in imports}
        standard = {e for e in found if e.module.partition(".")[0] in sys.stdlib_module_names}
        if others := found - standard:
            standard.add(_from("typing", "TYPE_CHECKING"))
        return _statements(standard), _statements(others)

    def _usable(
        self, node: ast.expr | None, bindings: dict[str, set[NeededImport]]
    ) -> ast.expr | None:
        try:
            node = node and _Unquoted().visit(node)
        except SyntaxError:
            return None
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} if node else ()
        needed = {name: bindings.get(name) for name in names}
        for name, imports in needed.items():
            is_known = imports or hasattr(builtins, name)
            if not is_known or self._names.get(name, imports) != imports:
                return None
        self._names |= {name: imports for name, imports in needed.items() if imports}
        return node


class _Unquoted(ast.NodeTransformer):
    """Turns quoted types into plain ones. Text in `Literal` and `Annotated` is not a type."""

    def visit_Constant(self, node: ast.Constant) -> Any:
        if not isinstance(node.value, str):
            return node
        return self.visit(ast.parse(node.value.strip(), mode="eval").body)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        kind = ast.unparse(node.value).rpartition(".")[2]
        if kind == "Annotated" and isinstance(node.slice, ast.Tuple):
            return self.visit(node.slice.elts[0])
        return node if kind == "Literal" else self.generic_visit(node)


def module_of(path: str) -> str:
    """Guess a file's module from the packages above it, or else from the current folder."""
    folder, name = os.path.split(os.path.abspath(path).removesuffix(".py"))
    parts = [name]
    while os.path.isfile(os.path.join(folder, "__init__.py")) or (
        folder.startswith(os.path.join(os.getcwd(), "")) and os.path.basename(folder) != "src"
    ):
        folder, name = os.path.split(folder)
        parts.insert(0, name)
    return ".".join(parts).removesuffix(".__init__")


def _declaration(source: dict[str, Any]) -> tuple[Function, dict[str, set[NeededImport]]] | None:
    try:
        with open(source["file"], "rb") as file:
            tree = ast.parse(file.read())
    except _UNREADABLE:
        return None
    named = [n for n in ast.walk(tree) if isinstance(n, Function) and n.name == source["name"]]
    if not named:
        return None
    module = source.get("module") or "__main__"
    module = module_of(source["file"]) if module in ("__main__", "__mp_main__") else module
    is_package = os.path.basename(source["file"]) == "__init__.py"
    bindings: dict[str, set[NeededImport]] = {}
    for name, found in _bindings(tree, module, module if is_package else module.rpartition(".")[0]):
        # `import a.b` and `import a.c` both bind `a`. Otherwise the first binding counts.
        if name not in bindings or found.statement.startswith(f"import {name}."):
            bindings.setdefault(name, set()).add(found)
    return min(named, key=lambda node: abs(node.lineno - source["line"])), bindings


def _bindings(block: ast.AST, module: str, package: str) -> Iterator[tuple[str, NeededImport]]:
    """Yield the names at a module's top level, each with the way for a plugin to import it."""
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.Import):
            for alias in node.names:
                name = alias.asname or alias.name.partition(".")[0]
                yield name, NeededImport(alias.name, f"import {ast.unparse(alias)}")
        elif isinstance(node, ast.ImportFrom):
            if node.level <= len(package.split(".")) * bool(package):
                written = "." * node.level + (node.module or "")
                origin = importlib.util.resolve_name(written, package)
                for alias in node.names:
                    yield alias.asname or alias.name, _from(origin, ast.unparse(alias))
        elif isinstance(node, ast.ClassDef | Function):
            yield node.name, _from(module, node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, _from(module, node.id)
        else:
            yield from _bindings(node, module, package)


def _from(module: str, name: str) -> NeededImport:
    if module.startswith("hotplug_plugins"):
        module = "." + module.partition(".")[2]
    return NeededImport(module, f"from {module} import {name}")


def _statements(imports: set[NeededImport]) -> list[str]:
    """Sort imports as isort does, with one statement for all the names of a module."""
    lines = sorted(each.statement for each in imports if each.statement.startswith("import "))
    names: dict[str, list[str]] = {}
    for module, statement in sorted(each for each in imports if each.statement not in lines):
        names.setdefault(module, []).append(statement.partition(" import ")[2])
    for module, found in names.items():
        found.sort(key=lambda name: not name.isupper())
        lines.append(f"from {module} import {', '.join(found)}")
    return lines


def _parameters(arguments: ast.arguments) -> list[ast.arg]:
    return [node for node in ast.iter_child_nodes(arguments) if isinstance(node, ast.arg)]


def _or_none(result: ast.expr) -> str:
    """Any implementation may decline to answer, and the new one does."""
    text = ast.unparse(result)
    members = text.split(" | ")
    is_optional = "None" in (members[0], members[-1])
    kind = text.partition("[")[0].rpartition(".")[2]
    return text if is_optional or kind in ("Optional", "Any", "object") else f"{text} | None"
