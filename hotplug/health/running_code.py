"""Finds where a generation's code is running, whoever has called it.

A framework calls a mount's routes itself, often on a thread of its own, so no implementation is on
those stacks.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType

from hotplug.base.reports import Place
from hotplug.hooks.model.provider import Impl
from hotplug.instruments.stack import plugin_calls
from hotplug.loading.generation import Generation


def places(generation: Generation, apart_from: list[plugin_calls.FoundCall]) -> Counter[Place]:
    """Count the threads, tasks and greenlets at each line of a generation with implementations."""
    known = set(plugin_calls.still_running(apart_from).values())
    found = plugin_calls.still_running(plugin_calls.find(_stand_ins(generation)))
    return Counter(place for place in found.values() if place not in known)


def _stand_ins(generation: Generation) -> Iterator[Impl]:
    """The search takes implementations, so yield one for each function in the plugin's source."""
    for owner in generation.import_closure():
        if owner.unit.fixed or (owner.is_plugin and owner is not generation):
            continue
        for name, module in owner.modules.copy().items():
            for code in _nested_in(owner.code(name)):
                cells = tuple(CellType() for _ in code.co_freevars)
                stand_in = copy.copy(generation.all_impls[0])
                stand_in.function = FunctionType(code, vars(module), closure=cells)
                yield stand_in


def _nested_in(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _nested_in(each)
