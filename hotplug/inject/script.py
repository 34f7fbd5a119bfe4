"""What `attach` has another process run on a new thread, with a call of `start_host` added.

It uses only the standard library, as the process may have no hotplug. hotplug and its libraries are
then borrowed from the command's environment, without touching `sys.path`. The libraries go under a
private name, so the program's own imports find just what they would have found.
"""

import builtins
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

LIBRARIES = ("packaging", "platformdirs", "pluggy", "watchdog")
_PRIVATE = "_hotplug_borrowed"
_OLDEST_PLUGGY = (1, 6)


def start_host(request: dict[str, Any]) -> None:
    try:
        _make_importable(request["places"])
        from hotplug.inject import attached

        attached.start(request["settings"], request["runtime"], borrowed())
    except BaseException as error:
        is_ours = type(error).__module__.startswith("hotplug.")
        _reply(request, str(error) if is_ours else f"{type(error).__name__}: {error}")
    else:
        _reply(request, "")


def _reply(request: dict[str, Any], problem: str) -> None:
    try:
        with open(request["reply"], "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(problem + "\0")
    except OSError:
        pass  # The command has gone.


def borrowed() -> list[str]:
    """Return the names of the packages that come from the command's environment."""
    return list(getattr(sys.modules.get(_PRIVATE), "places", ()))


def _make_importable(places: dict[str, str]) -> None:
    """`places` has the folder in which the command has each package."""
    import importlib.util

    if _PRIVATE in sys.modules:
        return
    if own := importlib.util.find_spec("hotplug"):
        folders = own.submodule_search_locations or ()
        if own.origin and any(os.path.isdir(os.path.join(f, "inject")) for f in folders):
            if "hotplug" in sys.modules or not _has_old_pluggy():
                return
            places = {"pluggy": places["pluggy"]}
        elif own.origin:  # Without an origin, it is some folder that happens to have the name.
            raise ImportError(
                f"the program has its own hotplug, which is too old for attach ({own.origin}); "
                "upgrade that one"
            )
    package = sys.modules[_PRIVATE] = ModuleType(_PRIVATE)
    vars(package).update(__path__=[], places=places)
    sys.meta_path.insert(0, _Borrower(places))


def _has_old_pluggy() -> bool:
    parts = str(getattr(sys.modules.get("pluggy"), "__version__", "")).split(".")[:2]
    return all(map(str.isdigit, parts)) and tuple(map(int, parts)) < _OLDEST_PLUGGY


class _Borrower:
    """Finds hotplug and the borrowed libraries, and sends their imports to each other."""

    def __init__(self, places: dict[str, str]) -> None:
        self._places = places
        self._libraries = [name for name in places if name != "hotplug"]
        self._builtins = vars(builtins) | {"__import__": self._import}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in ("hotplug", _PRIVATE):
            return None
        place = self._places.get(name.removeprefix(f"{_PRIVATE}."))
        spec = PathFinder.find_spec(name, [place] if place else path)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.origin, self)
        return spec

    def redirect_imports(self, module: ModuleType, source: bytes) -> None:
        """Do so only where it is needed: code that a module executes inherits its built-ins."""
        names = [*self._libraries, "importlib_metadata"]
        if any(f"{word} {n}".encode() in source for n in names for word in ("import", "from")):
            vars(module)["__builtins__"] = self._builtins

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = "" if level else name.partition(".")[0]
        if name == top == "importlib_metadata" and "hotplug" in self._places:
            return __import__("importlib.metadata", fromlist=["version"])  # It is a backport.
        if top not in self._libraries:
            return __import__(name, globals, locals, fromlist or (), level)
        module = __import__(f"{_PRIVATE}.{name}", fromlist=fromlist or ())
        return module if fromlist else sys.modules[f"{_PRIVATE}.{top}"]


class _Loader(SourceFileLoader):
    """Loads a module of hotplug or of a borrowed library."""

    def __init__(self, name: str, path: str, borrower: _Borrower) -> None:
        super().__init__(name, path)
        self._borrower = borrower

    def exec_module(self, module: ModuleType) -> None:
        self._borrower.redirect_imports(module, self.get_data(self.path))
        super().exec_module(module)
