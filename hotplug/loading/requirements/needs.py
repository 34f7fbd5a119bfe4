"""Checks a plugin's needs against this process, and knows when a failed load is worth retrying."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from hotplug.base.errors import LoadError, Problem
from hotplug.base.origin import origin_of
from hotplug.loading.requirements.metadata import Needs
from hotplug.sources.installed import imported
from hotplug.sources.installed.distributions import metadata

if TYPE_CHECKING:
    from packaging.requirements import Requirement


class Unmet(LoadError, ImportError):
    """A need is not met.

    It is also an `ImportError`, so that a plugin can treat the import of a waiting one as optional.
    """


class FromOutside:
    """A retry condition that depends on the disk. A host that does not watch does not poll it."""

    def __init__(self, test: Callable[[], bool]) -> None:
        self._test = test

    def __call__(self) -> bool:
        return self._test()


class Defined:
    """A retry condition: a module that was still being imported has now defined a name."""

    def __init__(self, module: str, attribute: str) -> None:
        self.module, self.attribute = module, attribute

    def __call__(self) -> bool:
        return self.attribute in getattr(sys.modules.get(self.module), "__dict__", ())


def check(needs: Needs) -> None:
    """Raise `Unmet` unless the interpreter, packages and environment variables suit."""
    problem = _problem(needs)
    if problem:
        raise Unmet(problem, retry=FromOutside(lambda: _problem(needs) != problem))


def install_command(requirements: Iterable[str]) -> list[str]:
    """The command that installs into this process's environment: pip if it has that, else uv."""
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        return ["uv", "pip", "install", "--python", sys.executable, *requirements]
    return [sys.executable, "-m", "pip", "install", *requirements]


def _problem(needs: Needs) -> Problem | None:
    missing = []
    if needs.python:
        from packaging.specifiers import SpecifierSet

        version = ".".join(map(str, sys.version_info[:3]))
        if version not in SpecifierSet(needs.python):
            missing.append(f"needs Python {needs.python}, and this is {version}")
    missing += [
        f"needs the environment variable {name}; set it in the program's environment"
        for name in needs.env
        if name not in os.environ
    ]
    declared, lacking = _applicable(needs.dependencies), []
    for requirement in declared:
        if lack := _lack(requirement, set()):
            missing.append(f"needs {requirement} ({lack})")
            lacking.append(requirement)
        elif message := _outdated(requirement):
            return needs.unmet(message)._replace(reason="restart-needed")
    advice, install = _how_to_install(needs, lacking, declared) if lacking else ([], [])
    return needs.unmet("\n".join(missing + advice), tuple(install)) if missing else None


def _how_to_install(
    needs: Needs, lacking: list[Requirement], declared: list[Requirement]
) -> tuple[list[str], list[str]]:
    """The lines of advice, and the installer's arguments if `hotplug install` may run it."""
    from hotplug.loading.requirements import uv_sources

    try:
        arguments = uv_sources.arguments(needs, lacking, declared)
    except uv_sources.NeedsUv as refusal:
        why = f"{refusal}, so installing by name could fetch another package from the public index"
        return [why, _uv_advice(needs, refusal.file, lacking)], []
    return [f"install with: {shlex.join(install_command(arguments))}"], arguments


def _uv_advice(needs: Needs, file: str, lacking: list[Requirement]) -> str:
    """How to have uv follow a file's sources. `uv pip install -r` would ignore its indexes."""
    if file != needs.file:
        command = ["uv", "add", "--project", os.path.dirname(file), *map(str, lacking)]
    elif sys.prefix != sys.base_prefix:
        sync = ["uv", "sync", "--script", file, "--python", sys.executable, "--active", "--inexact"]
        command = ["env", f"VIRTUAL_ENV={sys.prefix}", *sync]
    else:
        return f"install it from there for {sys.executable}, with the installer's --index-url"
    return f"install with: {shlex.join(command)}"


def _applicable(texts: Iterable[str], extra: str = "") -> list[Requirement]:
    found = []
    for text in texts:
        from packaging.requirements import Requirement

        try:
            requirement = Requirement(text)
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                requirement.marker = None
                found.append(requirement)
        except (ValueError, KeyError):
            continue  # It is another package's metadata. A plugin's own was checked when read.
    return found


def _lack(requirement: Requirement, seen: set[str]) -> str | None:
    """What keeps a requirement, with its extras, from being met."""
    if str(requirement) in seen:
        return None
    seen.add(str(requirement))
    try:
        distribution = metadata().distribution(requirement.name)
        version, requires = distribution.version, distribution.requires or []
        direct_url = distribution.read_text("direct_url.json")
    except Exception:
        return f"{requirement.name} is not installed"
    if not _allows(requirement, version):
        return f"{requirement.name} {version} is installed"
    if not _is_from_its_url(requirement, direct_url):
        return f"{requirement.name} {version} is from elsewhere; if pip keeps it, uninstall it"
    always = set(map(str, _applicable(requires))) if requirement.extras else set()
    added = (r for extra in sorted(requirement.extras) for r in _applicable(requires, extra))
    return next(filter(None, (_lack(r, seen) for r in added if str(r) not in always)), None)


def _allows(requirement: Requirement, version: str) -> bool:
    try:
        specifier = requirement.specifier
        return not specifier or specifier.contains(version, prereleases=True)
    except ValueError:
        return False


def _is_from_its_url(requirement: Requirement, direct_url: str | bytes | None) -> bool:
    if not requirement.url:
        return True
    from hotplug.loading.requirements.direct_urls import is_from

    return is_from(requirement.url, direct_url)


def _project(requirement: Requirement) -> str:
    from packaging.utils import canonicalize_name

    return canonicalize_name(requirement.name)


def _outdated(declared: Requirement) -> str | None:
    """Why a requirement that is met on disk is not met by the modules in memory, if it is not."""
    for requirement in _with_dependencies(declared, set()):
        found = imported.outdated(_project(requirement))
        if not imported.any_outdated():
            return None  # That is so in most programs, which are spared the walk.
        if found is None:
            continue
        version, direct_url = found.release
        if not (_allows(requirement, version) and _is_from_its_url(requirement, direct_url)):
            through = "" if requirement is declared else f", which needs {requirement}"
            return f"needs {declared}{through}, and the program has imported {version}; restart it"
    return None


def _with_dependencies(requirement: Requirement, seen: set[str]) -> Iterator[Requirement]:
    """A requirement, and then those of its distribution, directly or not."""
    if str(requirement) in seen:
        return
    seen.add(str(requirement))
    yield requirement
    try:
        requires = metadata().requires(requirement.name) or []
    except Exception:
        return  # It is not installed, or its metadata is broken.
    for extra in ("", *sorted(requirement.extras)):
        for dependency in _applicable(requires, extra):
            yield from _with_dependencies(dependency, seen)


def retry_after(error: BaseException) -> Callable[[], bool] | None:
    """For an import that failed: a test of whether what it lacked has turned up since."""
    with contextlib.suppress(BaseException):  # A plugin's exception may raise when it is read.
        if isinstance(error, LoadError):
            return error.retry
        if isinstance(error, ModuleNotFoundError) and (name := error.name):
            return None if _is_findable(name) else FromOutside(lambda: _is_findable(name))
    return too_early(error)


def too_early(error: BaseException) -> Defined | None:
    """The module and name, if a plugin wanted something that the program may yet define."""
    attribute = module = None
    with contextlib.suppress(BaseException):  # A plugin's exception may raise when it is read.
        if isinstance(error, AttributeError):
            attribute, module = error.name, error.obj
        elif isinstance(error, ImportError):
            found = re.match(r"cannot import name '(\w+)'", error.msg or "")
            attribute, module = found and found[1], sys.modules.get(error.name or "")
    if not attribute or type(module) is not type(sys) or origin_of(vars(module)):
        return None
    name = vars(module).get("__name__", "")
    running = name == "__main__" or getattr(vars(module).get("__spec__"), "_initializing", False)
    return Defined(name, attribute) if running else None


def _is_findable(name: str) -> bool:
    parent = name.rpartition(".")[0]
    try:
        return (not parent or parent in sys.modules) and importlib.util.find_spec(name) is not None
    except Exception:
        return False
