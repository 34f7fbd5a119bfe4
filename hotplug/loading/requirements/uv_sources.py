"""Applies `[tool.uv.sources]` to the requirements that are to be installed.

An installer that is given only a name fetches it from the public index, where anyone may have
published a package of that name. So a name that has a source is installed from there or not at all.
"""

from __future__ import annotations

import os
import pathlib
import tomllib
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hotplug.base import log
from hotplug.loading.requirements.metadata import Needs
from hotplug.sources.installed.distributions import read_file

_INDEX_KEYS = ("index-url", "extra-index-url", "find-links", "no-index")


class NeedsUv(Exception):
    """A source that no argument of an installer can express."""

    def __init__(self, file: str, reason: str) -> None:
        super().__init__(f"{log.short_path(file)} {reason}")
        self.file = file


class _Table(NamedTuple):
    """A `[tool.uv]` table, and the file that has it."""

    values: dict[str, Any]
    file: str

    @property
    def sources(self) -> dict[str, Any]:
        sources = self.values.get("sources", {})
        if not isinstance(sources, dict):
            raise self.refusal("has a [tool.uv.sources] that is not a table")
        return {canonicalize_name(name): source for name, source in sources.items()}

    def has_own_index(self) -> bool:
        """Whether it names an index for all packages, and not only for those that ask for it."""
        indexes = self.values.get("index", [])
        is_explicit = isinstance(indexes, list) and all(
            isinstance(index, dict) and index.get("explicit") for index in indexes
        )
        return not is_explicit or any(self.values.get(key) for key in _INDEX_KEYS)

    def refusal(self, reason: str) -> NeedsUv:
        return NeedsUv(self.file, reason)


def arguments(needs: Needs, missing: list[Requirement], declared: list[Requirement]) -> list[str]:
    """What to pass to `pip install` or `uv pip install`. Raises `NeedsUv`.

    Every source in the plugin's block is passed, even if that package is not missing: another may
    depend on it, and the installer would otherwise look for a suitable version by name.
    """
    block = _Table(needs.uv if isinstance(needs.uv, dict) else {}, needs.file or "")
    tables = [block, *_project_tables(block.file)]
    found = []
    for requirement in missing:
        name: str = canonicalize_name(requirement.name)
        table = next((each for each in tables if name in each.sources), block)
        direct = None if requirement.url else _direct(requirement, table)
        if not (direct or requirement.url) and block.has_own_index():
            raise block.refusal("names an index of its own in [tool.uv]")
        found.append(direct or str(requirement))
    by_name: dict[str, Requirement] = {canonicalize_name(each.name): each for each in declared}
    for name in sorted(block.sources.keys() - {canonicalize_name(each.name) for each in missing}):
        if direct := _direct(by_name.get(name) or _named(name, block), block):
            found.append(direct)
    return found


def _named(name: str, table: _Table) -> Requirement:
    try:
        return Requirement(name)
    except ValueError:
        raise table.refusal(f"has a source for {name!r}, which is no package's name") from None


def _project_tables(plugin: str) -> list[_Table]:
    """That of the nearest `pyproject.toml` above the plugin, and that of its workspace's root."""
    tables: list[_Table] = []
    for folder in pathlib.Path(plugin).absolute().parents:
        path = str(folder / "pyproject.toml")
        if data := read_file(path):
            try:
                tool = tomllib.loads(data.decode("utf-8-sig")).get("tool", {})
                table = _Table(dict(tool.get("uv", {})), path)
            except (ValueError, TypeError, AttributeError):
                raise NeedsUv(path, "is not valid, and may name a source") from None
            if "workspace" in table.values:
                return [*tables, table]
            tables = tables or [table]
    return tables


def _direct(requirement: Requirement, table: _Table) -> str | None:
    """The requirement with its source written into it, or `None` if no source applies."""
    listed = table.sources.get(canonicalize_name(requirement.name), [])
    try:
        for source in listed if isinstance(listed, list) else [listed]:
            if "marker" not in source or Marker(source["marker"]).evaluate():
                return _argument(requirement, source, table)
    except (ValueError, TypeError, AttributeError, KeyError):
        raise table.refusal(f"has a source for {requirement.name} that is not valid") from None
    return None


def _argument(requirement: Requirement, source: dict[str, Any], table: _Table) -> str:
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    if "path" in source:
        path = os.path.abspath(os.path.join(os.path.dirname(table.file), source["path"]))
        if source.get("editable"):
            return f"--editable={path}{extras}"
        url = pathlib.Path(path).as_uri()
    elif "git" in source:
        url = "git+" + source["git"].removeprefix("git+")
        if revision := source.get("rev") or source.get("tag") or source.get("branch"):
            url += f"@{revision}"
    elif "url" in source:
        url = source["url"]
    else:
        where = f"the index {source['index']!r}" if "index" in source else "its workspace"
        raise table.refusal(f"takes {requirement.name} from {where}")
    if "subdirectory" in source:
        url += f"#subdirectory={source['subdirectory']}"
    return f"{requirement.name}{extras} @ {url}"
