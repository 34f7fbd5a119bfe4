"""Takes annotations apart, and says in plain words what they and TOML's values are."""

from __future__ import annotations

import collections.abc as abc
import dataclasses
import datetime
import decimal
import enum
import pathlib
import types
import typing
from typing import Any

from hotplug.configuration.records import is_record, is_root_model
from hotplug.configuration.secret import Secret

REFERENCE = 'a reference, { env = "NAME" } or { file = "PATH" }'
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    decimal.Decimal: "a number",
    str: "text in quotes",
    pathlib.PurePath: "a path in quotes",
    datetime.datetime: "a date and time",
    datetime.date: "a date",
    datetime.time: "a time",
    datetime.timedelta: 'a duration such as "PT30S"',
    Secret: REFERENCE,
    abc.Mapping: "a table",
    bytes: "base64 text in quotes",
    abc.Iterable: "a list",
}
_FOUND = {int: "a whole number", float: "a number with a fraction", str: "text"}
_WRAPPERS = (typing.Annotated, typing.Final, typing.Required, typing.NotRequired)


def bare(hint: Any) -> Any:
    """Take off all that only names or describes a type."""
    if typing.get_origin(hint) in _WRAPPERS:
        return bare(typing.get_args(hint)[0])
    if isinstance(hint, dataclasses.InitVar):
        return bare(hint.type)
    if isinstance(hint, typing.NewType):
        return bare(hint.__supertype__)
    if is_root_model(hint):
        return bare(hint.model_fields["root"].annotation)
    return bare(hint.__value__) if type(hint).__name__ == "TypeAliasType" else hint


def choices(hint: Any) -> list[Any]:
    """Return the members of a union, or else the type itself. TOML has nothing for `None`."""
    plain = bare(hint)
    if typing.get_origin(plain) not in (typing.Union, types.UnionType):
        return [hint]
    members = (each for each in typing.get_args(plain) if each is not types.NoneType)
    return [choice for member in members for choice in choices(member)]


def class_of(hint: Any) -> type[Any]:
    """Return `list` for `list[int]`, and `object` for what is no class, such as a `Literal`."""
    found = typing.get_origin(bare(hint)) or bare(hint)
    return found if isinstance(found, type) and found is not Any else object


def expected(hint: Any) -> str:
    return " or ".join(dict.fromkeys(map(_one_expected, choices(hint))))


def _one_expected(hint: Any) -> str:
    cls, arguments = class_of(hint), typing.get_args(bare(hint))
    if typing.get_origin(bare(hint)) is typing.Literal:
        return _one_of(arguments)
    if issubclass(cls, enum.Enum):
        return _one_of([member.value for member in cls])
    if is_record(cls):
        return "a table"
    if cls is tuple and arguments and ... not in arguments:
        return f"a list of {len(arguments)} values"
    words = (text for kind, text in _WORDS.items() if issubclass(cls, kind))
    return next(words, "a value" if cls is object else f"a {cls.__name__}")


def _one_of(values: abc.Sequence[object]) -> str:
    spelt = [f'"{value}"' if isinstance(value, str) else str(value).lower() for value in values]
    return spelt[0] if len(spelt) == 1 else f"one of {', '.join(spelt)}"


def found(value: object) -> str:
    """Name the kind of a value, without the value itself."""
    return _FOUND.get(type(value)) or expected(type(value))
