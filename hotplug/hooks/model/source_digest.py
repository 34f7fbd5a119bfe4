"""The digest of a reference's source, by which stored winners are matched to it."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib.util import resolve_name
from types import CodeType, ModuleType
from typing import Any

from hotplug.base.origin import origin_of
from hotplug.hooks.model.params import innermost

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def digest(function: Callable[..., Any]) -> str:
    """Hash a function's `def`, what that uses from its file, and the user's modules among that.

    Call this at the declaration. Later, the file may no longer be what the process runs.
    """
    inner = innermost(function)
    code = getattr(inner, "__code__", None)
    text = type(inner).__qualname__
    if isinstance(code, CodeType):
        text = _from_source(code, getattr(inner, "__globals__", {})) or _from_code(code)
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()


def _from_source(code: CodeType, namespace: dict[str, Any]) -> str | None:
    origin = origin_of(namespace)
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError, SystemError):
        data = origin.sources.get(code.co_filename) if origin else None
        if data is None:
            with open(code.co_filename, "rb") as file:
                data = file.read()
        module = ast.parse(data, code.co_filename)
        for node in ast.walk(module):
            if isinstance(node, _Function) and _first_line(node) == code.co_firstlineno:
                used = _with_what_it_uses(node, module)
                imported = (value for x in used for value in _imported(x, namespace))
                return "\n".join([*map(ast.dump, used), *filter(None, map(_own_source, imported))])
    return None


def _own_source(value: object) -> str:
    """The digest of the file that defines an imported module, function or class.

    Only the program's own files count: not libraries, nor plugins, which have digests already.
    """
    if not isinstance(value, ModuleType) and callable(value):
        value = sys.modules.get(getattr(value, "__module__", None) or "")
    names = vars(value) if isinstance(value, ModuleType) else {}
    file, package = names.get("__file__") or "", names.get("__name__", "").partition(".")[0]
    is_library = package == "hotplug" or package in sys.stdlib_module_names
    is_installed = {"site-packages", "dist-packages"} & set(file.split(os.sep))
    if file.endswith(".py") and not (is_library or is_installed or origin_of(names)):
        with contextlib.suppress(OSError), open(file, "rb") as source:
            return hashlib.sha256(source.read()).hexdigest()
    return ""


def _imported(node: ast.AST, namespace: dict[str, Any]) -> Iterator[object]:
    """Yield the object that an import binds, and its module, since a constant names no module."""
    if not isinstance(node, ast.Import | ast.ImportFrom) or _bound(node.names[0]) not in namespace:
        # An import that never ran, as under `if TYPE_CHECKING`, must not count: its module is
        # loaded in some processes and not in others.
        return
    if isinstance(node, ast.Import):
        yield sys.modules.get(node.names[0].name)
    else:
        yield namespace[_bound(node.names[0])]
        with contextlib.suppress(ImportError):
            name = "." * node.level + (node.module or "")
            yield sys.modules.get(resolve_name(name, namespace.get("__package__")))


def _bound(alias: ast.alias) -> str:
    return (alias.asname or alias.name).partition(".")[0]


def _first_line(node: _Function) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


def _with_what_it_uses(function: ast.AST, module: ast.Module) -> list[ast.AST]:
    definitions: dict[str, list[ast.AST]] = {}
    for name, definition in _definitions(module):
        definitions.setdefault(name, []).append(definition)
    found = [function]
    for each in found:
        names = [node.id for node in ast.walk(each) if isinstance(node, ast.Name)]
        for name in names:
            found += definitions.pop(name, ())
    return found


def _definitions(scope: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """The top-level functions, classes, assignments and imports, also under `if` and `try`."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _Function | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Import):
            yield from ((_bound(alias), ast.Import([alias])) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield _bound(alias), ast.ImportFrom(node.module, [alias], node.level)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for part in ast.walk(node):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    yield part.id, node
        else:
            yield from _definitions(node)


def _from_code(code: CodeType) -> str:
    """Describe a function by its byte code, for when it has no file."""
    return repr((code.co_code, code.co_names, [_constant(each) for each in code.co_consts]))


def _constant(value: object) -> object:
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return _from_code(value) if isinstance(value, CodeType) else value
