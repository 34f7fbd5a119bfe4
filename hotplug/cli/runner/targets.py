"""The four kinds of program that `serve` can run in its own process."""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from hotplug.base.errors import UsageError, did_you_mean
from hotplug.sources.installed.distributions import metadata

Main = Callable[[], Any]
Compiler = Callable[[str, bytes], CodeType]
"""Compiles a script, given its path and its bytes."""
_KINDS = "a target is module:function, script.py, -m module or the name of a console script"


def _compile(path: str, data: bytes) -> CodeType:
    return compile(data, path, "exec", dont_inherit=True)


class RunTarget(NamedTuple):
    """The program to run, as the command line names it."""

    text: str
    is_module: bool = False
    compiler: Compiler = _compile

    @property
    def is_script(self) -> bool:
        is_path = self.text.endswith(".py") or (os.sep in self.text and ":" not in self.text)
        return is_path and not self.is_module

    def load(self, app_dir: str, arguments: list[str]) -> Main:
        """Set up `sys.path` and `sys.argv`, import what can be, and return what runs the rest."""
        if not os.path.isdir(app_dir):
            raise UsageError(f"the app folder {app_dir} does not exist; check --app-dir")
        sys.path.insert(0, app_dir)
        sys.argv[:] = [self.text, *arguments]
        if self.is_module:
            return _module(self.text)
        if self.is_script:
            return _script(self.text, app_dir, self.compiler)
        if ":" in self.text:
            return _function(self.text)
        return _console_script(self.text, app_dir, self.compiler)


def _function(text: str) -> Main:
    name, _, attributes = text.partition(":")
    if not all(part.isidentifier() for part in (*name.split("."), *attributes.split("."))):
        raise UsageError(f"{text!r} is not of the form module:function; {_KINDS}")
    if name.endswith(".py") and os.path.isfile(name):
        raise UsageError(f"leave out the .py: hotplug serve {name[:-3]}:{attributes}")
    _find(name)
    found: Any = importlib.import_module(name)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            advice = did_you_mean(attribute, dir(found)) or "; name the function that runs it"
            raise UsageError(f"{name} has no attribute {attribute!r}{advice}")
        found = getattr(found, attribute)
    _check_runnable(text, found)
    entry: Main = found
    return entry


def _check_runnable(text: str, found: object) -> None:
    if not callable(found):
        raise UsageError(f"{text} is a {type(found).__name__}, not a function; {_KINDS}")
    try:
        parameters = inspect.signature(found).parameters.values()
    except (TypeError, ValueError, NameError):
        return
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    is_async = any(map(inspect.iscoroutinefunction, (found, type(found).__call__)))
    if len(required) == 3 and (is_async or "scope" in required):
        line = f"hotplug serve -m uvicorn -- {text}"
        raise UsageError(f"{text} is an ASGI application, which needs a server: {line}")
    if len(required) == 2 and (required[0].startswith("env") or not inspect.isroutine(found)):
        line = f"hotplug serve -m gunicorn -- {text}"
        raise UsageError(f"{text} is a WSGI application, which needs a server: {line}")
    if required:
        raise UsageError(
            f"{text} needs the arguments {', '.join(required)}, and is called with none; "
            "those after `--` are in sys.argv"
        )


def _console_script(name: str, app_dir: str, compiler: Compiler) -> Main:
    known = []
    for distribution in metadata().distributions():
        try:
            points = list(distribution.entry_points.select(group="console_scripts"))
        except Exception:
            continue  # Another package's broken metadata is not our concern.
        for point in points:
            if point.name == name:
                # As for the script itself, the current folder must not shadow its imports.
                sys.path.append(sys.path.pop(0))
                if os.path.isfile(script := os.path.join(os.path.dirname(sys.executable), name)):
                    sys.argv[0] = script  # Django's reloader insists that this file exists.
                entry: Main = point.load()
                return entry
            known.append(point.name)
    if os.path.isfile(os.path.join(app_dir, name)):
        return _script(name, app_dir, compiler)
    if os.path.exists(os.path.join(app_dir, f"{name}.py")):
        raise UsageError(
            f"{name!r} is not a console script; did you mean {name}:main or {name}.py?"
        )
    advice = did_you_mean(name, known) or f"; {_KINDS}"
    raise UsageError(f"no console script named {name!r} is installed{advice}")


def _script(text: str, app_dir: str, compiler: Compiler) -> Main:
    path = os.path.abspath(text if os.path.exists(text) else os.path.join(app_dir, text))
    try:
        with open(path, "rb") as file:
            code = compiler(path, file.read())
    except OSError as error:
        raise UsageError(f"cannot read the script {text} ({error.strerror})") from None
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    name = os.path.basename(path).partition(".")[0]
    loader = SourceFileLoader("__main__", path)
    return _as_main(code, name, __file__=path, __loader__=loader, __cached__=None)


def _module(name: str) -> Main:
    spec = _find(name)
    if spec.submodule_search_locations is not None:
        importlib.import_module(name)
        spec = _find(f"{name}.__main__", f"the package {name} has no __main__.py to run")
    code = getattr(spec.loader, "get_code", lambda name: None)(spec.name)
    if code is None:
        raise UsageError(f"the module {name} has no Python code to run")
    sys.argv[0] = spec.origin or name
    names = {"__loader__": spec.loader, "__package__": spec.parent, "__cached__": spec.cached}
    return _as_main(code, spec.name, __file__=spec.origin, __spec__=spec, **names)


def _find(name: str, otherwise: str = "") -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name) if name.strip(".") == name != "" else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module may exist, but an import in its parent package has failed.
        spec = None
    if spec is None:
        raise UsageError(
            otherwise
            or f"there is no module {name!r} in {sys.path[0]} or installed; "
            "check its name, or give its folder with --app-dir"
        )
    return spec


def _as_main(code: CodeType, name: str, **attributes: Any) -> Main:
    """Make the new `__main__` now, so that a plugin which imports it by name gets this module."""
    module = ModuleType("__main__")
    vars(module).update(attributes, __builtins__=builtins)
    sys.modules["__main__"] = module
    if name not in sys.modules and _would_import(name, attributes["__file__"]):
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    return functools.partial(exec, code, vars(module))


def _would_import(name: str, path: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return bool(spec and spec.origin and os.path.realpath(spec.origin) == os.path.realpath(path))
