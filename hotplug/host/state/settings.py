"""A host's settings. An argument beats `HOTPLUG_<SETTING>`, which beats `pyproject.toml`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, get_type_hints

from hotplug.base.errors import UsageError, did_you_mean

Reader = Callable[[Any, str], Any]
"""Checks a value, given the folder that relative paths start from. Raises `ValueError`."""


class _FromEnvironment(str):
    """Text that may stand for a list, a number or a truth value."""


def _text(value: Any, base: str) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("a string that is not empty")
    return str(value)


def _optional(read: Reader) -> Reader:
    return lambda value, base: None if value in (None, False, "") else read(value, base)


def _path(value: Any, base: str) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise ValueError("a path")
    return os.path.abspath(os.path.join(base, os.path.expanduser(path)))


def _signers(value: Any, base: str) -> str | None:
    """An empty value is an error: an unset shell variable must not turn the check off."""
    return None if value is None or value is False else _path(value, base)


def _many(read: Reader, separator: str) -> Reader:
    def read_all(value: Any, base: str) -> tuple[Any, ...]:
        if isinstance(value, _FromEnvironment):
            value = [part.strip() for part in value.split(separator) if part.strip()]
        items = value if isinstance(value, list | tuple | set | frozenset) else [value]
        try:
            return tuple(dict.fromkeys(read(item, base) for item in items))
        except ValueError as error:
            raise ValueError(f"a list, each item {error}") from None

    return read_all


def _flag(value: Any, base: str) -> bool:
    if isinstance(value, _FromEnvironment):
        words = {True: ("1", "true", "yes", "on"), False: ("0", "false", "no", "off")}
        value = next((truth for truth in words if value.strip().lower() in words[truth]), value)
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _seconds(value: Any, base: str) -> float:
    try:
        number = float(value) if type(value) in (int, float, _FromEnvironment) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not number >= 0:
        raise ValueError("a number of seconds (0 or more)")
    return number


def _limit(value: Any, base: str) -> float:
    if (seconds := _seconds(value, base)) == 0:
        raise ValueError("more than 0 seconds (inf for no limit)")
    return seconds


def _number(value: Any) -> float:
    """Return a number, or text that stands for one, as a float. Anything else gives `nan`."""
    try:
        return float(value) if type(value) in (int, float) or isinstance(value, str) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def _share(value: Any, base: str) -> float | None:
    if value is None or value is False:
        return None
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    share = _number(value.strip()[:-1]) / 100 if is_percent else _number(value)
    if not 0 <= share <= 1:
        raise ValueError("a share of the calls, such as 0.1 or 10%")
    return share or None


def _count(value: Any, base: str) -> int:
    if not ((number := _number(value)) >= 1 and number.is_integer()):
        raise ValueError("a whole number (1 or more)")
    return int(number)


def _factor(value: Any, base: str) -> float:
    if not (number := _number(value)) > 1:
        raise ValueError("a number above 1 (inf for no limit)")
    return number


class Settings(NamedTuple):
    """A host's settings. Each field's annotation names the function that checks it."""

    plugins: Annotated[tuple[str, ...], _many(_path, os.pathsep)] = ("plugins",)
    app_dir: Annotated[str, _path] = "."
    name: Annotated[str | None, _optional(_text)] = None
    group: Annotated[str | None, _optional(_text)] = "hotplug"
    poll: Annotated[bool, _flag] = False
    watch: Annotated[bool, _flag] = True
    require: Annotated[tuple[str, ...], _many(_text, ",")] = ()
    load_timeout: Annotated[float, _limit] = 30.0
    drain_timeout: Annotated[float, _seconds] = 30.0
    verbose: Annotated[bool, _flag] = False
    control: Annotated[bool, _flag] = True
    workers: Annotated[bool, _flag] = True
    adopt: Annotated[str | None, _optional(_text)] = None
    tuning_cache: Annotated[str | None, _optional(_path)] = None
    allowed_signers: Annotated[str | None, _signers] = None
    identity: Annotated[str | None, _optional(_path)] = None
    allow_world_writable: Annotated[bool, _flag] = False
    hold_on_error: Annotated[bool, _flag] = False
    patch: Annotated[tuple[str, ...], _many(_path, os.pathsep)] = ()
    settle: Annotated[float, _seconds] = 0.0
    metrics: Annotated[bool, _flag] = False
    canary: Annotated[float | None, _share] = None
    shadow: Annotated[float | None, _share] = None
    trial_calls: Annotated[int, _count] = 200
    trial_timeout: Annotated[float, _limit] = 300.0
    trial_slowdown: Annotated[float, _factor] = 3.0
    auto_promote: Annotated[bool, _flag] = True
    state_dir: Annotated[str | None, _optional(_path)] = None

    @property
    def has_trials(self) -> bool:
        return bool(self.canary or self.shadow)


_READERS: dict[str, Reader] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Settings, include_extras=True).items()
}


def resolve(given: Mapping[str, Any]) -> Settings:
    explicit = from_arguments(given) | {
        name: value for name, value in _from_environment().items() if name not in given
    }
    chosen = _from_project(explicit.get("app_dir")) | explicit
    if chosen.get("allowed_signers"):
        chosen.setdefault("group", None)  # Entry points are unsigned, so they must be asked for.
    if chosen.get("allowed_signers") and chosen.get("patch"):
        raise UsageError(
            "--patch and `hotplug dev` apply unsigned saves, which --allowed-signers forbids; "
            "leave out one or the other"
        )
    if chosen.get("canary") and chosen.get("shadow"):
        raise UsageError(
            "canary and shadow are both set, and a trial is one or the other; set one to 0"
        )
    return Settings(**_checked(Settings()._asdict(), ".", "the default of {}") | chosen)


def from_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    return _checked(given, ".", "the setting {}")


def _from_environment() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in _READERS:
        variable = f"HOTPLUG_{name.upper()}"
        text = os.environ.get(variable)
        if text or (text == "" and name in ("group", "allowed_signers")):
            found |= _checked({name: _FromEnvironment(text)}, ".", variable)
    return found


def _from_project(app_dir: str | None) -> dict[str, Any]:
    """`[tool.hotplug]` in the app folder's `pyproject.toml`, or else in the current folder's."""
    for folder in filter(None, (app_dir, ".")):
        path = os.path.join(folder, "pyproject.toml")
        if (table := _read_table(os.path.normpath(path))) is not None:
            where = os.path.normpath(path).replace("{", "{{").replace("}", "}}")
            return _checked(table, folder, where + ": [tool.hotplug] {}", hyphens=True)
    return {}


def _read_table(path: str) -> dict[str, Any] | None:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"{path}: cannot read it ({error.strerror})") from None
    if b"hotplug" not in data.replace(b"\0", b""):
        return None
    import tomllib

    try:
        tool = tomllib.loads(data.decode("utf-8-sig")).get("tool")
    except UnicodeDecodeError:
        raise UsageError(f"{path}: it is not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: it is not valid TOML: {error}") from None
    table = tool.get("hotplug") if isinstance(tool, dict) else None
    if table is not None and not isinstance(table, dict):
        raise UsageError(f"{path}: tool.hotplug must be a table, written as [tool.hotplug]")
    return table


def _checked(
    values: Mapping[str, Any], base: str, place: str, *, hyphens: bool = False
) -> dict[str, Any]:
    """With `hyphens`, a key may be spelled as its flag is, which is the custom in TOML."""
    checked: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for key, value in values.items():
        name = key.replace("-", "_") if hyphens else key
        if name not in _READERS:
            advice = did_you_mean(name, _READERS) or f"; the settings are {', '.join(_READERS)}"
            raise UsageError(f"{place.format(repr(key))} is unknown{advice}")
        try:
            result = _READERS[name](value, base)
        except ValueError as error:
            shown = "" if name == "identity" else f", not {value!r}"  # It may be the key itself.
            raise UsageError(f"{place.format(key)} must be {error}{shown}") from None
        first = keys.setdefault(name, key)
        if checked.setdefault(name, result) != result:
            raise UsageError(
                f"{place.format(first)} and {key} are the same setting, "
                "with different values; remove one of them"
            )
    return checked
