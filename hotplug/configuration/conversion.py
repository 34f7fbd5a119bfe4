"""Turns a TOML table into a dataclass or a pydantic model.

msgspec converts and checks the values of a dataclass, and pydantic those of a model. What is here
is what neither does: it matches the keys, fetches secrets, and keeps track of where each value is.
"""

from __future__ import annotations

import collections.abc as abc
import pathlib
import re
import typing
from collections.abc import Callable
from typing import Any

import msgspec

from hotplug.base import exceptions
from hotplug.base.errors import HotplugError, UsageError, did_you_mean
from hotplug.configuration import hints, records
from hotplug.configuration.mistakes import Key, Mistake
from hotplug.configuration.records import RecordField
from hotplug.configuration.secret import Secret

_SEQUENCES = (list, tuple, set, frozenset, abc.Sequence, abc.Set, abc.Collection, abc.Iterable)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


class Converter:
    """One conversion. Its methods raise `Mistake`."""

    def __init__(self, fetch_secret: Callable[[str, str], Secret], in_model: bool = False) -> None:
        self._fetch_secret = fetch_secret
        self._in_model = in_model
        """Inside a pydantic model, values are left for the model to convert by its own rules."""

    def convert(self, table: dict[str, Any], cls: type[Any]) -> Any:
        if not records.is_record(hints.bare(cls)) and not records.is_pydantic(cls):
            raise UsageError(
                f"config needs a dataclass or a pydantic model, and {cls.__name__} is neither; "
                "put @dataclass above it, or call config() for a dict"
            )
        return self._value(table, cls, ())

    def _value(self, value: Any, hint: Any, key: Key) -> Any:
        if records.is_pydantic(hint) and not self._in_model:
            checked = Converter(self._fetch_secret, in_model=True)._value(value, hint, key)
            return _validate(hint, checked, value, key)
        *others, last = choices = hints.choices(hint)
        if others:
            return self._first_that_fits(value, choices, hint, key)
        if last is not hint:
            return self._value(value, last, key)
        cls = hints.class_of(hint)
        if cls is Secret:
            return self._secret(value, key)
        if cls.__name__ in ("SecretStr", "SecretBytes"):
            message = f"a {cls.__name__} would be stored with the file; make it a hotplug.Secret"
            raise Mistake(message, key)
        if records.is_pydantic(cls) and cls is not hint and not self._in_model:
            return self._value(value, cls, key)
        if records.is_record(cls) and isinstance(value, dict):
            return self._record(value, cls, key)
        if cls in _MAPPINGS and isinstance(value, dict):
            return self._mapping(value, hint, key)
        if cls in _SEQUENCES and isinstance(value, list):
            return self._sequence(value, hint, key)
        if records.is_record(cls) and not self._in_model:
            raise _wrong_type(value, hint, key)
        return self._plain(value, hint, key)

    def _first_that_fits(self, value: Any, choices: list[Any], hint: Any, key: Key) -> Any:
        """If none fits, the mistake that lies deepest says most about what was meant."""
        mistakes = []
        for choice in sorted(choices, key=lambda each: hints.class_of(each) is not type(value)):
            try:
                if self._in_model and records.is_pydantic(choice):
                    Converter(self._fetch_secret)._value(value, choice, key)
                return self._value(value, choice, key)
            except Mistake as mistake:
                mistakes.append(mistake)
        deepest = max(mistakes, key=lambda each: len(each.key))
        is_specific = len(deepest.key) > len(key) or _is_reference(value)
        raise deepest if is_specific else _wrong_type(value, hint, key)

    def _secret(self, value: Any, key: Key) -> Secret:
        if not _is_reference(value):
            advice = "; a secret is never written in this file" * isinstance(value, str)
            raise Mistake(f"{_wrong_type(value, Secret, key).message}{advice}", key)
        try:
            return self._fetch_secret(*next(iter(value.items())))
        except Mistake as mistake:
            mistake.key = key
            raise

    def _record(self, table: dict[str, Any], cls: type[Any], key: Key) -> Any:
        fields, values = records.fields_of(cls), {}
        for name, field in _match_keys(table, fields, cls, key).items():
            values[field.name] = self._value(table[name], field.hint, (*key, name))
        for field in fields:
            if field.is_required and field.name not in values:
                values[field.name] = self._missing(field, (*key, field.name))
        return values if self._in_model else _construct(cls, values, key)

    def _missing(self, field: RecordField, key: Key) -> Any:
        """A table may be left out if all its fields have defaults. TOML cannot say `None`."""
        if records.is_record(hints.bare(field.hint)):
            return self._value({}, field.hint, key)
        raise Mistake(f"it is missing; expected {hints.expected(field.hint)}", key)

    def _mapping(self, table: dict[str, Any], hint: Any, key: Key) -> Any:
        key_hint, item_hint = typing.get_args(hints.bare(hint)) or (Any, Any)
        items = {name: self._value(item, item_hint, (*key, name)) for name, item in table.items()}
        return self._plain(items, _with_limits(dict[key_hint, Any], hint), key)  # type: ignore[valid-type]

    def _sequence(self, values: list[Any], hint: Any, key: Key) -> Any:
        cls, item_hints = hints.class_of(hint), typing.get_args(hints.bare(hint))
        if cls is not tuple or not item_hints or ... in item_hints:
            item_hints = (item_hints or (Any,))[:1] * len(values)
        if len(item_hints) != len(values):
            raise Mistake(f"expected {hints.expected(hint)}, and found {len(values)}", key)
        items = [self._value(it, item_hints[n], (*key, n)) for n, it in enumerate(values)]
        outer = list if cls in (abc.Collection, abc.Iterable) else cls
        return self._plain(items, _with_limits(outer, hint), key)

    def _plain(self, value: Any, hint: Any, key: Key) -> Any:
        """Convert what needs no keys matched and no secrets fetched."""
        if self._in_model:
            if _is_reference(value) and hints.class_of(hint) in (str, bytes):
                raise _wrong_type(value, hint, key)
            return value
        target = _with_limits(hints.bare(hint), hint)
        try:
            return msgspec.convert(value, target, dec_hook=_from_text, str_keys=True)
        except msgspec.ValidationError as error:
            if isinstance(error.__cause__, UsageError):
                raise error.__cause__ from None
            raise _from_msgspec(str(error), value, hint, key) from None


def _match_keys(
    table: dict[str, Any], fields: list[RecordField], cls: type[Any], key: Key
) -> dict[str, RecordField]:
    """Return the field that each key sets. `max-amount` sets `max_amount`."""
    exact = {name: field for field in fields for name in (*field.other_names, field.name)}
    loose = {_normal(name): field for name, field in exact.items()}
    matched: dict[str, RecordField] = {}
    set_by: dict[str, str] = {}
    for name in table:
        field = exact.get(name) or loose.get(_normal(name))
        if field is None and records.takes_any_key(cls):
            field = RecordField(name, (), Any, False)
        if field is None:
            names = [each.name for each in fields]
            advice = did_you_mean(name, names) or f"; its keys are {', '.join(names) or 'none'}"
            raise Mistake(f"{cls.__name__} has no such key{advice}", (*key, name))
        if (first := set_by.setdefault(field.name, name)) != name:
            raise Mistake(f"it is also set as {first}; remove one of the two", (*key, name))
        matched[name] = field
    return matched


def _normal(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).casefold()


def _is_reference(value: object) -> bool:
    if not (isinstance(value, dict) and len(value) == 1):
        return False
    ((kind, name),) = value.items()
    return kind in ("env", "file") and isinstance(name, str) and bool(name) and "\0" not in name


def _with_limits(target: Any, hint: Any) -> Any:
    """Carry the `msgspec.Meta` of an annotation over to another type."""
    limits = [each for each in getattr(hint, "__metadata__", ()) if isinstance(each, msgspec.Meta)]
    return typing.Annotated[target, *limits] if limits else target


def _from_text(cls: Any, value: Any) -> Any:
    """Make the classes that msgspec does not know."""
    if cls is object or (isinstance(cls, type) and isinstance(value, cls)):
        return value
    kind = hints.class_of(cls)
    if issubclass(kind, pathlib.PurePath | re.Pattern) or kind.__module__ == "ipaddress":
        try:
            return (re.compile if kind is re.Pattern else kind)(msgspec.convert(value, str))
        except (ValueError, re.error, OverflowError, RecursionError):
            raise ValueError("Invalid value") from None
    raise UsageError(
        f"config cannot make a {kind.__name__} from TOML; "
        "declare the field as text or a number, and convert it in __post_init__"
    )


def _wrong_type(value: object, hint: Any, key: Key) -> Mistake:
    advice = "; only a hotplug.Secret field takes a reference" * _is_reference(value)
    return Mistake(f"expected {hints.expected(hint)}, and found {hints.found(value)}{advice}", key)


def _from_msgspec(message: str, value: object, hint: Any, key: Key) -> Mistake:
    """Only msgspec's messages about limits are passed on, as some others quote the value."""
    if limit := re.fullmatch(r"Expected `[^`]+` ((?:[<>]|of length|that's|matching).*)", message):
        return Mistake(f"expected {hints.expected(hint)} {limit[1]}", key)
    if "`key` in" in message:
        keys = hints.expected(typing.get_args(hints.bare(hint))[0])
        return Mistake(f"expected each key to be {keys}", key)
    if message.startswith("Expected"):
        return _wrong_type(value, hint, key)
    return Mistake(f"expected {hints.expected(hint)}", key)


def _construct(cls: type[Any], values: dict[str, Any], key: Key) -> Any:
    """An error from `__post_init__` is the class's own verdict on the values."""
    try:
        return cls(**values)
    except (ValueError, AssertionError) as error:
        if isinstance(error, HotplugError):
            raise
        message = exceptions.message(error) or f"{cls.__name__} refuses these values"
        raise Mistake(message, key) from None


def _validate(model: Any, values: Any, written: Any, key: Key) -> Any:
    """pydantic's own report quotes the input, so only the place and the message are taken."""
    try:
        return model.__pydantic_validator__.validate_python(values)
    except ValueError as error:
        if not hasattr(error, "errors"):
            raise
        first = error.errors(include_url=False, include_input=False)[0]
    message = first["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    raise Mistake(message, (*key, *_within(values, written, first["loc"])))


def _within(value: Any, written: Any, place: Key) -> Key:
    """Spell a place as the file does, without the steps that pydantic adds for a union."""
    if not place:
        return ()
    step, rest = place[0], place[1:]
    if isinstance(value, list) and isinstance(step, int) and step < len(value):
        return (step, *_within(value[step], written[step], rest))
    if not (isinstance(value, dict) and step in value):
        return _within(value, written, rest)
    # A converted table has the file's keys in their order, and then the tables that were left out.
    name = dict(zip(value, written, strict=False)).get(step, step)
    return (name, *_within(value[step], written.get(name, {}), rest))
