"""The file that `hotplug new` writes, and hook points as they can be read from source alone."""

from __future__ import annotations

import ast
import keyword
import os
import re
from collections.abc import Iterator
from typing import Any

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.cli.commands.annotations import Annotator

Hook = dict[str, Any]
_SKIPPED = ("__pycache__", "node_modules", "site-packages", "build")
_MAX_FILES = 20_000


def plugin_source(hooks: dict[str, Hook]) -> str:
    annotator = Annotator({*hooks, "adopted", "hookimpl", "pluggy", "TYPE_CHECKING"})
    functions = [_implementation(name, hook, annotator) for name, hook in hooks.items()]
    standard, others = annotator.imports()
    projects = {hook.get("project") for hook in hooks.values()}
    blocks = ["from __future__ import annotations"] * bool(standard) + ["\n".join(standard)]
    blocks += ["import pluggy"] * any(projects)
    blocks += ["from hotplug import hookimpl"] * (None in projects)
    if others:  # The program's modules may be only half run when its plugins load.
        blocks.append("\n    ".join(["if TYPE_CHECKING:", *others]))
    blocks += [f"adopted = pluggy.HookimplMarker({project!r})" for project in projects if project]
    return "\n\n\n".join(["\n\n".join(filter(None, blocks)), *functions]) + "\n"


def write(folder: str, name: str, source: str) -> str:
    path = os.path.abspath(os.path.join(folder, f"{name}.py"))
    package = path.removesuffix(".py")
    try:
        if os.path.exists(os.path.join(package, "__init__.py")):
            raise FileExistsError
        os.makedirs(folder, 0o755, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o664)
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(source)
    except OSError as error:
        if isinstance(error, FileExistsError) and os.path.isdir(folder):
            why = f"{log.short_path(folder)} already has a plugin named {name}; choose another name"
        else:
            why = f"cannot write {log.short_path(path)} ({error.strerror}); choose a folder with -p"
        raise HotplugError(why) from None
    return path


def declared_under(folder: str) -> dict[str, Hook]:
    """Hook points that are declared with a decorator. No code is run to find them."""
    found: dict[str, Hook] = {}
    for _, path in zip(range(_MAX_FILES), _sources(folder), strict=False):
        try:
            with open(path, "rb") as file:
                data = file.read()
            if b"hookpoint" in data:
                # If a name is declared twice, the file that was found first counts.
                found = dict(_declarations(ast.parse(data), path)) | found
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue
    return found


def _implementation(name: str, hook: Hook, annotator: Annotator) -> str:
    mark, function = "adopted" if hook.get("project") else "hookimpl", name
    if not name.isidentifier() or keyword.iskeyword(name):
        mark, function = f"{mark}(specname={name!r})", "answer_" + re.sub(r"\W", "_", name)
    summary = log.plain((hook.get("doc") or "").partition("\n")[0])
    signature = annotator.signature(hook["parameters"], hook.get("source"))
    lines = [
        f"@{mark}",
        f"{'async ' * hook['is_async']}def {function}{signature}:",
        *[f"    # {summary}"] * bool(summary),
        "    return None  # None is no answer",
    ]
    return "\n".join(lines)


def _sources(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _SKIPPED)
        paths = (os.path.join(parent, name) for name in sorted(files) if name.endswith(".py"))
        yield from filter(os.path.isfile, paths)


def _declarations(tree: ast.AST, path: str) -> Iterator[tuple[str, Hook]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            for name in filter(None, (_declared_name(d, node.name) for d in node.decorator_list)):
                is_async = isinstance(node, ast.AsyncFunctionDef)
                hook = {"parameters": _bare(node.args), "is_async": is_async}
                source = {"file": path, "name": node.name, "line": node.lineno}
                yield name, hook | {"doc": ast.get_docstring(node), "source": source}


def _declared_name(decorator: ast.expr, function: str) -> str | None:
    call = decorator if isinstance(decorator, ast.Call) else None
    if ast.unparse(call.func if call else decorator).rpartition(".")[2] != "hookpoint":
        return None
    given = (word.value for word in (call.keywords if call else ()) if word.arg == "name")
    return next((str(name.value) for name in given if isinstance(name, ast.Constant)), function)


def _bare(parameters: ast.arguments) -> str:
    """Return the parameters as a running host gives them: without annotations and defaults."""
    parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)
    for node in ast.walk(parameters):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(parameters)
