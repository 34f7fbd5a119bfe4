"""Reads the fields of the classes that a table can become: dataclasses and pydantic models.

pydantic is never imported. Its classes are recognised by their attributes.
"""

from __future__ import annotations

import dataclasses
import typing
from typing import Any, NamedTuple

from hotplug.base.errors import UsageError


class RecordField(NamedTuple):
    """One field that a configuration file can set."""

    name: str
    """The name under which the class takes it: for a pydantic field with an alias, that alias."""
    other_names: tuple[str, ...]
    hint: Any
    is_required: bool


def is_pydantic(cls: object) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__pydantic_validator__")


def is_record(cls: object) -> bool:
    if not isinstance(cls, type):
        return False
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return (
        dataclasses.is_dataclass(cls)
        or typing.is_typeddict(cls)
        or is_named_tuple
        or (is_pydantic(cls) and not is_root_model(cls))
    )


def is_root_model(cls: object) -> bool:
    return getattr(cls, "__pydantic_root_model__", False)


def takes_any_key(cls: type[Any]) -> bool:
    return is_pydantic(cls) and getattr(cls, "model_config", {}).get("extra") == "allow"


def fields_of(cls: type[Any]) -> list[RecordField]:
    if is_pydantic(cls):
        return _pydantic_fields(cls)
    hints = _hints(cls)
    if typing.is_typeddict(cls):
        required = cls.__required_keys__
        return [RecordField(name, (), hint, name in required) for name, hint in hints.items()]
    if not dataclasses.is_dataclass(cls):
        defaults = cls._field_defaults
        return [RecordField(n, (), hints.get(n, Any), n not in defaults) for n in cls._fields]
    return [
        RecordField(name, (), hints[name], _is_required(field))
        for name, field in cls.__dataclass_fields__.items()
        if field.init and (typing.get_origin(hints[name]) or hints[name]) is not typing.ClassVar
    ]


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def _hints(cls: type[Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(cls, include_extras=True)
    except NameError as error:
        raise UsageError(
            f"config cannot read the annotations of {cls.__name__} ({error}); define or import "
            "each class that they name at the top level of the module, above the call"
        ) from None


def _pydantic_fields(cls: Any) -> list[RecordField]:
    if hasattr(cls, "model_rebuild"):
        cls.model_rebuild()  # An annotation may name a class that was defined after the model.
    found = []
    for name, field in (getattr(cls, "__pydantic_fields__", None) or cls.model_fields).items():
        alias = field.validation_alias or field.alias
        first, *others = [*map(_first_key, getattr(alias, "choices", [alias or name])), name]
        is_required = field.is_required() and not hasattr(cls, "settings_customise_sources")
        hint = Any if hasattr(alias, "path") else field.annotation
        found.append(RecordField(first, tuple(others), hint, is_required))
    return found


def _first_key(alias: Any) -> str:
    """An `AliasPath` begins at a key of the model's own table."""
    return alias if isinstance(alias, str) else str(alias.path[0])
