"""Ties resources to the generations that use them.

A generation imports a file as it imports a helper. So the two commit, are held back, go on trial
and roll back together, by the rules that hold for helpers.

A secret is only watched, through `retry_on`. It is thus no part of a plugin's source: it is in no
digest, no history and nothing that is sent to a worker, and a rollback keeps the newest secret.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from hotplug.base.errors import LoadError, Problem
from hotplug.base.files import is_inside
from hotplug.hooks.model.provider import GenerationState
from hotplug.loading.generation import Generation, Reads
from hotplug.loading.requirements.metadata import Needs
from hotplug.sources import resource_names
from hotplug.sources.unit import Unit, digest_with_resources


def reads_of(generation: Generation) -> Reads:
    if generation.reads is None:
        generation.reads = Reads()
    return generation.reads


def bind(generation: Generation, name: str) -> Unit:
    """Return the version of a resource that belongs to a generation. Raises `LoadError`."""
    if bound := generation.imports.get(name):
        return bound.unit
    if problem := generation.scope.follow(name, generation).problem:
        watch(generation, name)
        raise LoadError(problem)
    bound = generation.imports.setdefault(name, generation.scope.provide(name))
    generation.scope.note_import(generation)
    if generation.state is not GenerationState.LOADING:
        reads_of(generation).late_names.add(name)
        generation.scope.note_late_read(generation, bound.unit)
    return bound.unit


def watch(generation: Generation, name: str) -> Unit:
    """Have a change to a resource reload a generation, or retry its load, without binding it."""
    unit = generation.scope.follow(name, generation)
    generation.retry_on.setdefault(name, unit)
    generation.scope.note_import(generation)
    return unit


def repeat_later(generation: Generation, key: object, read: Callable[[Generation], object]) -> None:
    """If a read came after the load, have the next generation make it before its commit.

    A bad edit is then a bad save, and not an error in every call. `read` must not refer to the
    generation or its classes.
    """
    if generation.state is not GenerationState.LOADING:
        reads_of(generation).late.setdefault(key, read)


def repeat_late_reads(generation: Generation, previous: Generation | None) -> None:
    """Changed code may no longer make those reads, so this applies only to the same code."""
    if not (previous and previous.reads and previous.unit.sha256 == generation.unit.sha256):
        return
    reads, before = reads_of(generation), set(generation.imports)
    for key, read in list(previous.reads.late.items()):
        if read(generation) is not None:
            reads.late[key] = read
    reads.late_names |= generation.imports.keys() - before


def root_of(generation: Generation) -> str:
    """Return the folder that a generation's data files must be in."""
    unit = generation.unit
    directory = unit.path if os.path.isdir(unit.path) else os.path.dirname(unit.path)
    if unit.module or not unit.files[""].is_package:
        return directory
    return os.path.dirname(os.path.dirname(unit.path))


def bind_declared(generation: Generation, blocks: Iterable[Needs]) -> None:
    """Bind the patterns under `data = [...]`, before any of the generation's code runs."""
    for block in blocks:
        for pattern in block.data:
            start, rest = _split(os.path.dirname(block.file or ""), pattern)
            if not is_inside(start, root_of(generation)):
                message = f"the `data` entry {pattern!r} leaves the plugins folder; move it in"
                raise LoadError(Problem("config", message, block.file, block.line))
            bind(generation, resource_names.of_pattern(start, rest))


def _split(directory: str, pattern: str) -> tuple[str, str]:
    """Return the directory at which a pattern begins, and the rest, which has no `..` in it."""
    path = os.path.normpath(os.path.join(directory, pattern))
    start = os.path.commonpath([directory, path])
    return start, path.removeprefix(start).lstrip(os.sep) or "**"


def shown_digest(plugin: Generation) -> str:
    """Return a plugin's `sha256`, which covers the configuration and data that its load read.

    What only a call reads is left out. Otherwise a worker that has not had such a call yet would
    seem to serve other source.
    """
    if not plugin.imports:
        return plugin.unit.sha256
    used = {
        imported.name: imported.unit
        for each in plugin.import_closure()
        for name, imported in list(each.imports.items())
        if not (each.reads and name in each.reads.late_names)
    }
    return digest_with_resources(plugin.unit, used.values())


def secrets_of(generations: Iterable[Generation]) -> dict[str, Unit | None]:
    """Return the unit of each secret file that these generations have read, as it was then."""
    watched = (item for each in generations for item in list(each.retry_on.items()))
    return {name: unit for name, unit in watched if name.startswith(resource_names.SECRET)}
