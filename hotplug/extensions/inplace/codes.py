"""Tells which code object of a new version succeeds each one of the old, and whether it differs."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import NamedTuple

Start = tuple[str, int]
"""A function's name and first line, by which its code and its syntax tree find each other."""


class Pair(NamedTuple):
    """A code object of the old version, and its successor, if it has one."""

    old: CodeType
    new: CodeType | None
    parent: Pair | None

    @property
    def is_identical(self) -> bool:
        return self.old == self.new

    @property
    def is_changed(self) -> bool:
        """Whether it does something else, and has not just moved to other lines."""
        return not self.is_identical and (not self.new or shape(self.old) != shape(self.new))

    @property
    def is_changed_itself(self) -> bool:
        """Whether it has changed outside the bodies of the named functions inside it."""
        if self.is_identical:
            return False
        return not self.new or shape(self.old, deep=False) != shape(self.new, deep=False)


def children(code: CodeType) -> list[CodeType]:
    return [const for const in code.co_consts if type(const) is CodeType]


def walk(code: CodeType) -> Iterator[CodeType]:
    yield code
    for child in children(code):
        yield from walk(child)


def start_of(code: CodeType) -> Start:
    return code.co_name, code.co_firstlineno


def is_function(code: CodeType) -> bool:
    """False for the code of a module or a class."""
    return bool(code.co_flags & inspect.CO_OPTIMIZED)


def is_named_function(code: CodeType) -> bool:
    return is_function(code) and code.co_name.isidentifier() and code.co_name != "__annotate__"


def is_nested(code: CodeType) -> bool:
    return "<locals>" in code.co_qualname


def parameters(code: CodeType) -> tuple[object, ...]:
    variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + variadic.bit_count()]
    return names, code.co_argcount, code.co_posonlyargcount, variadic


def shape(code: CodeType, deep: bool = True) -> CodeType:
    """Return the code without its positions. Unless `deep`, named functions in it are left out."""

    def reduced(const: object) -> object:
        if type(const) is not CodeType:
            return const
        return shape(const, deep) if deep or not is_named_function(const) else const.co_name

    consts = tuple(map(reduced, code.co_consts))
    return code.replace(co_consts=consts, co_firstlineno=1, co_linetable=b"")


def pair_all(old: CodeType, new: CodeType, moves: Mapping[Start, int]) -> list[Pair]:
    """Pair two modules' code in the order of `walk(old)`. `moves` has the known new first lines."""

    def descend(pair: Pair) -> Iterator[Pair]:
        yield pair
        successors = _successors(pair, moves)
        for child in children(pair.old):
            yield from descend(Pair(child, successors.get(id(child)), pair))

    return list(descend(Pair(old, new, None)))


def _successors(parent: Pair, moves: Mapping[Start, int]) -> dict[int, CodeType]:
    groups: dict[str, tuple[list[CodeType], list[CodeType]]] = defaultdict(lambda: ([], []))
    for side, code in enumerate(filter(None, (parent.old, parent.new))):
        for child in children(code):
            groups[child.co_name][side].append(child)
    found = (pair for group in groups.values() for pair in _match(*group, parent, moves))
    return {id(old): new for old, new in found}


def _match(
    olds: list[CodeType], news: list[CodeType], parent: Pair, moves: Mapping[Start, int]
) -> Iterator[tuple[CodeType, CodeType]]:
    """Pair the children that share a name. Where that would be a guess, only equal ones pair."""
    if len(olds) == len(news) and (len(olds) == 1 or not parent.is_changed_itself):
        yield from zip(olds, news, strict=True)
        return
    for old in olds:
        line = moves.get(start_of(old))
        fitting = (
            n for n in news if (n.co_firstlineno == line if line else shape(n) == shape(old))
        )
        if new := next(fitting, None):
            news = [each for each in news if each is not new]
            yield old, new
