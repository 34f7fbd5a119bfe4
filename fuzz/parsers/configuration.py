"""A plugin's TOML file, and its conversion into a class that has a field of every kind."""

import contextlib
import dataclasses
import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import re
import uuid
import warnings
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import msgspec

from hotplug import Secret
from hotplug.base.errors import LoadError
from hotplug.configuration import toml_file
from hotplug.configuration.conversion import Converter
from hotplug.configuration.mistakes import Mistake
from hotplug.configuration.shown import as_shown
from hotplug.sources.unit import SourceFile

from parsers.target import Parser


class Level(enum.Enum):
    """An enumeration."""

    LOW, HIGH = "low", "high"


class Point(NamedTuple):
    """A named tuple."""

    x: int
    y: float = 0.0


class Labels(TypedDict, total=False):
    """A typed dictionary."""

    team: str


@dataclasses.dataclass
class Rule:
    """A class that contains itself."""

    limit: Annotated[int, msgspec.Meta(gt=0)] = 1
    rules: list["Rule"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Everything:
    """The class that each file is converted into."""

    rule: Rule
    key: Secret | None = None
    max_amount: int = 0
    share: float = 0.0
    mode: Literal["fast", 1] = "fast"
    level: Level = Level.LOW
    day: datetime.date | None = None
    moment: datetime.datetime | datetime.time | None = None
    wait: datetime.timedelta | None = None
    price: decimal.Decimal | None = None
    prices: frozenset[decimal.Decimal] = frozenset()
    token: uuid.UUID | None = None
    path: pathlib.Path | None = None
    pattern: re.Pattern | None = None
    network: ipaddress.IPv4Network | ipaddress.IPv6Address | None = None
    pair: tuple[int, str] | None = None
    tags: set[Any] | None = None
    weights: dict[int, float] | None = None
    point: Point | None = None
    labels: Labels | None = None
    anything: Any = None


def check_config(data: bytes) -> bool:
    file = SourceFile("a.toml", data)
    try:
        table = toml_file.parse(file)
        json.dumps(as_shown(table), allow_nan=False)
        with warnings.catch_warnings(action="ignore"), _reporting(file):
            result = Converter(lambda kind, name: Secret("k3y-9f")).convert(table, Everything)
    except LoadError as refusal:
        assert refusal.problem.reason == "config"
        assert 1 <= (refusal.problem.line or 1) <= len(data.splitlines()) + 1
        return False
    json.dumps(as_shown(result), allow_nan=False)
    return True


@contextlib.contextmanager
def _reporting(file: SourceFile):
    try:
        yield
    except Mistake as mistake:
        raise toml_file.report(mistake, file.path, file) from None


_SAMPLES = [
    b'key = { env = "KEY" }\nmax-amount = 9\nshare = 1\nmode = 1\nlevel = "high"\n',
    b'day = 2026-01-31\nmoment = 2026-01-31T10:00:00+01:00\nwait = "PT30S"\n',
    b'price = "1.50"\nprices = ["2"]\ntoken = "12345678-1234-5678-1234-567812345678"\n',
    b'path = "a/b"\npattern = "(?i)[a-c]{2,3}"\nnetwork = "10.0.0.0/8"\n',
    b'pair = [1, "a"]\ntags = [1, "a"]\nweights = { 1 = 0.5 }\nanything = [{ a = 1 }]\n',
    b'point = { x = 1 }\nlabels.team = "a"\n[rule]\nlimit = 2\n[[rule.rules]]\nlimit = 3\n',
]
_WORDS = [
    *(b"nan", b"-inf", b"sNaN", b"1e999", b"9" * 30, b"9" * 5000, b"0x" + b"f" * 5000, b"\\u0000"),
    *(b"[]", b"{}", b"[" * 3000, b"(" * 3000, b"a." * 3000, b'"', b"'''", b"\r", b"\xff"),
    b"\xef\xbb\xbf",
]

PARSERS = {"config": Parser(check_config, _SAMPLES, _WORDS)}
