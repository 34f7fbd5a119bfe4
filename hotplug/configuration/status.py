"""What `status` and the log say about a plugin's configuration and data."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from hotplug.base import log
from hotplug.base.text import some
from hotplug.loading import resources
from hotplug.loading.generation import Generation
from hotplug.sources import resource_names
from hotplug.sources.files import listing
from hotplug.sources.unit import Unit, same

_MAX_ENTRIES = 100_000
"""A search of a package for changed files ends after this many entries."""


def serving_config(plugin: Generation) -> dict[str, Any] | None:
    """Return the configuration that serves, or `None` if the plugin has not called `config`."""
    shown = (each.reads.shown.get(plugin.name) for each in _own(plugin) if each.reads)
    return next((table for table in shown if table is not None), None)


def not_taken_back(plugin: Generation, disk: Mapping[str, Unit]) -> list[str]:
    """For a plugin that is rolled back: a warning if it has files under `data`."""
    if not (declared := _declared(plugin)):
        return []
    changed = _changed_files(declared, disk)
    which = f"{some(changed)} changed" if changed else some(map(_shown, declared))
    return [
        f"a rollback cannot take back files that are listed under `data` ({which}); "
        "they stay as they are on disk, so put back any that the earlier source needs"
    ]


def left_behind(plugin: Generation, disk: Mapping[str, Unit], digest: str) -> list[str]:
    """For a stale plugin, whose source has `digest`: the files that have moved on without it."""
    warnings = []
    if changed := _changed_files(_declared(plugin), disk):
        warnings.append(
            f"{some(changed)} changed, and hotplug keeps no copy of files under `data`; "
            "the generation that serves gets them as they are now, if it opens them again"
        )
    secrets = resources.secrets_of(plugin.import_closure())
    if old := [
        unit.path for name, unit in secrets.items() if unit and not same(unit, disk.get(name))
    ]:
        warnings.append(
            f"{some(map(log.short_path, old))} changed, and the generation that serves has the "
            f"old secret; mend the problem, or run `hotplug rollback {plugin.name} --to {digest}`"
        )
    return warnings


def overlooked_files(plugin: Generation) -> list[str]:
    """Return warnings of files that seem to be meant for a plugin, and have no effect on it.

    This reads folders, so it runs only when someone asks about that one plugin.
    """
    used = [each.unit for each in plugin.import_closure() if each.unit.is_resource]
    used += filter(None, resources.secrets_of(plugin.import_closure()).values())
    known = {path for unit in used for path in _checksums(unit)} | {unit.path for unit in used}
    unmatched = [
        f"{_shown(unit)} is listed under `data`, and matches no file"
        for unit in _declared(plugin)
        if not _checksums(unit)
    ]
    return [*_misplaced_config(plugin, known), *unmatched, *_undeclared_changes(plugin, known)]


def _misplaced_config(plugin: Generation, known: set[str]) -> list[str]:
    """While the defaults apply, look for a file that has nearly the right name or place."""
    name, folders = f"{plugin.name}.toml", plugin.scope.resources.folder_paths()
    paths = [os.path.join(folder, name) for folder in folders]
    if serving_config(plugin) is None or not paths or any(map(os.path.exists, paths)):
        return []
    if link := next(filter(os.path.islink, paths), None):
        return [f"{log.short_path(link)} is a link to no file, so the defaults apply"]
    found = [path for folder in folders for path in _files_named(folder, [name, f"{name}.txt"])]
    if _is_package(plugin.unit):
        found += _files_named(os.path.dirname(plugin.unit.path), [name, "config.toml"])
    return [
        f"{log.short_path(path)} is not read, so the defaults apply; "
        f"if it is the configuration, move it to {log.short_path(paths[0])}"
        for path in found
        if path not in known
    ]


def _files_named(folder: str, names: list[str]) -> list[str]:
    """Case does not count, and a hyphen stands for an underscore."""
    wanted = {name.casefold().replace("-", "_") for name in names}
    try:
        entries = listing.entries(folder)
    except OSError:
        return []
    return [each.path for each in entries if each.name.casefold().replace("-", "_") in wanted]


def _undeclared_changes(plugin: Generation, known: set[str]) -> list[str]:
    packages = (each for each in _own(plugin) if _is_package(each.unit))
    changed = [path for each in packages for path in _written_since(each) if path not in known]
    if not changed:
        return []
    which = some(sorted(map(log.short_path, changed)))
    return [
        f"{which} changed, which reloads nothing; read it with hotplug.read_text, "
        "or list it under `data = [...]` in the plugin's `# /// script` block"
    ]


def _own(plugin: Generation) -> list[Generation]:
    """Return the plugin with its helpers, and for an entry point its package."""
    return [each for each in plugin.import_closure() if each is plugin or not each.is_plugin]


def _is_package(unit: Unit) -> bool:
    return "" in unit.files and unit.files[""].is_package


def _declared(plugin: Generation) -> list[Unit]:
    return [each.unit for each in _own(plugin) if each.name.startswith(resource_names.PATTERN)]


def _shown(unit: Unit) -> str:
    return log.short_path(unit.path)


def _changed_files(declared: list[Unit], disk: Mapping[str, Unit]) -> list[str]:
    changed = set()
    for unit in declared:
        now = disk.get(unit.name, unit)
        changed |= {path for path, _ in _checksums(unit).items() ^ _checksums(now).items()}
    return sorted(map(log.short_path, changed))


def _checksums(unit: Unit) -> dict[str, str]:
    """Return the checksum of each file that a pattern's unit stands for, by path."""
    if not (unit.name.startswith(resource_names.PATTERN) and unit.files):
        return {}
    from hotplug.sources.signing import manifest

    start, sums = resource_names.path_in(unit.name), manifest.parse(unit.files[""].data)
    return {os.path.join(start, path): checksum for path, checksum in sums.items()}


def _written_since(package: Generation) -> Iterator[str]:
    """Yield the files of a package, source apart, that were written after it was loaded."""
    directories, count = [os.path.dirname(package.unit.path)], 0
    while directories and count < _MAX_ENTRIES:
        try:
            for entry in listing.entries(directories.pop()):
                count += 1
                if listing.is_left_over(entry.name) or ".py." in f"{entry.name}.":
                    continue
                if entry.is_dir(follow_symlinks=False):
                    directories.append(entry.path)
                elif entry.is_file() and entry.stat().st_ctime > package.created:
                    yield entry.path
        except OSError:
            continue  # What cannot be listed, the plugin cannot read either.
