"""What a TOML file becomes, and what is said about one that does not fit its class."""

import datetime
import decimal
import gc
import ipaddress
import pathlib
import re
import sys
import uuid

import pytest

from support.common import ROOT, needs, plugin, run, wait_until, write
from support.configuration import LIMITS, configured, problem

NESTED = """
class Mode(enum.Enum):
    FAST = "fast"
@dataclass
class Rule:
    name: str
    limit: int = 1
@dataclass
class Window:
    seconds: float = 1.5
@dataclass
class Limits:
    window: Window
    max_amount: int = 500
    mode: Mode = Mode.FAST
    rules: list[Rule] = field(default_factory=list)
    rates: dict[str, int] = field(default_factory=dict)
    def __post_init__(self):
        if self.max_amount < 0:
            raise ValueError("max_amount must not be negative")
"""
MODELS = """
import pydantic
class Mode(enum.Enum):
    FAST = "fast"
class Rule(pydantic.BaseModel):
    name: str
    limit: int = 1
class Window(pydantic.BaseModel):
    seconds: float = 1.5
class Limits(pydantic.BaseModel):
    window: Window
    max_amount: int = pydantic.Field(500, ge=0)
    mode: Mode = Mode.FAST
    rules: list[Rule] = []
    rates: dict[str, int] = {}
"""


@pytest.fixture(params=["dataclass", "pydantic"])
def nested(request):
    if request.param == "dataclass":
        return NESTED
    needs("pydantic")
    return MODELS


def one_field(hint):
    return f"import ipaddress, re, uuid, msgspec\n@dataclass\nclass Limits:\n    value: {hint}\n"


@pytest.mark.parametrize(
    ("hint", "text", "expected"),
    [
        ("float", "3", 3.0),
        ("bool", "true", True),
        ("int | str", "'3'", "3"),
        ("int | None", "3", 3),
        ("typing.Literal['a', 'b']", "'b'", "b"),
        ("datetime.date", "2024-02-01", datetime.date(2024, 2, 1)),
        ("datetime.time", "10:30:00", datetime.time(10, 30)),
        ("datetime.datetime", "2024-02-01T10:30:00", datetime.datetime(2024, 2, 1, 10, 30)),
        ("datetime.timedelta", "'PT30S'", datetime.timedelta(seconds=30)),
        ("decimal.Decimal", "'0.10'", decimal.Decimal("0.10")),
        ("decimal.Decimal", "0.1", decimal.Decimal("0.1")),
        ("uuid.UUID", f"'{uuid.UUID(int=1)}'", uuid.UUID(int=1)),
        ("pathlib.Path", "'a/b'", pathlib.Path("a/b")),
        ("re.Pattern[str]", "'a+'", re.compile("a+")),
        ("ipaddress.IPv4Network", "'127.0.0.0/8'", ipaddress.IPv4Network("127.0.0.0/8")),
        ("tuple[int, str]", "[1, 'a']", (1, "a")),
        ("tuple[int, ...]", "[1, 2]", (1, 2)),
        ("frozenset[str]", "['a', 'a']", frozenset("a")),
        ("dict[int, list[float]]", "{ 1 = [2] }", {1: [2.0]}),
        ("dict[str, int]", "{ a-b = 1 }", {"a-b": 1}),
        ("typing.TypedDict('T', {'a_b': int})", "{ a-b = 1 }", {"a_b": 1}),
        ("typing.Any", "{ a = [1] }", {"a": [1]}),
    ],
)
def test_a_value_gets_its_fields_type(host, greet, hint, text, expected):
    host.write("fraud.toml", f"value = {text}", sync=False)
    host.write("fraud.py", configured("limits.value", one_field(hint)))
    assert [(type(each), each) for each in greet()] == [(type(expected), expected)], problem(host)


@pytest.mark.parametrize(
    ("hint", "text", "message"),
    [
        ("int", "true", "expected a whole number, and found true or false"),
        ("int", "1.5", "expected a whole number, and found a number with a fraction"),
        ("str", "1", "expected text in quotes, and found a whole number"),
        ("list[str]", "'a'", "expected a list, and found text"),
        ("int | bool", "'a'", "expected a whole number or true or false, and found text"),
        ("typing.Literal['a', 'b']", "'c'", 'expected one of "a", "b"'),
        ("tuple[int, int]", "[1]", "expected a list of 2 values, and found 1"),
        ("datetime.timedelta", "'30s'", 'expected a duration such as "PT30S"'),
        ("typing.Annotated[int, msgspec.Meta(gt=0)]", "0", "expected a whole number >= 1"),
        ("dict[int, int]", "{ a = 1 }", "expected each key to be a whole number"),
    ],
)
def test_a_wrong_value_is_reported_with_what_was_expected(host, hint, text, message):
    host.write("fraud.toml", f"value = {text}", sync=False)
    host.write("fraud.py", configured("limits.value", one_field(hint)))
    assert problem(host).reason == "config"
    assert problem(host).message.endswith(f"fraud.toml:1: value: {message}")


def test_nested_classes_and_their_defaults(host, greet, nested):
    host.write("fraud.toml", "mode = 'fast'\n[[rules]]\nname = 'a'", sync=False)
    result = "limits.window.seconds, limits.mode is Mode.FAST, limits.rules == [Rule(name='a')]"
    host.write("fraud.py", configured(result, nested))
    assert greet() == [(1.5, True, True)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_amuont = 1", ":1: max_amuont: Limits has no such key; did you mean 'max_amount'?"),
        ("[window]\nhours = 1", ":2: window.hours: Window has no such key; its keys are seconds"),
        ("[[rules]]\nlimit = 1", ": rules[0].name: it is missing; expected text in quotes"),
        ("[[rules]]\nname = 'a'\nlimit = 'x'", ":3: rules[0].limit: expected a"),
        ("[rates]\neur = 'x'", ":2: rates.eur: expected a"),
        ("#\nmax-amount = 'x'", ":2: max-amount: expected a"),
        ("max-amount = 1\nmax_amount = 2", ":2: max_amount: it is also set as max-amount"),
        ("max_amount = many", ":1: this is not valid TOML (Invalid value); text needs quotes"),
        ("a = " + "[" * 2000 + "]" * 2000, ": this is not valid TOML (it is nested more than"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_the_file_and_the_key(host, greet, nested, text, message):
    host.write("fraud.py", configured(classes=nested))
    host.write("fraud.toml", text)
    assert (greet(), problem(host).reason) == ([500], "config")
    assert f"fraud.toml{message}" in problem(host).message


def test_a_class_can_refuse_values_itself(host, nested):
    host.write("fraud.toml", "max_amount = -1", sync=False)
    host.write("fraud.py", configured(classes=nested))
    assert problem(host).reason == "config"
    assert re.search(r"fraud.toml.* max_amount.*(negative|equal to 0)", problem(host).message)


@pytest.mark.long
def test_the_file_may_be_saved_and_spelt_in_several_ways(host, greet, nested):
    host.write("fraud.py", configured(classes=nested))
    forms = [b"\xef\xbb\xbfmax_amount = %d", b"# a\r\nmax_amount = %d\r\n", b"#\rmax_amount = %d\r"]
    forms += [b"max-amount = %d", b"maxAmount = %d", b"MAX_AMOUNT = %d"]
    for amount, form in enumerate(forms):
        (host.folder / "fraud.toml").write_bytes(form % amount)
        host.sync()
        assert (greet(), plugin(host, "fraud").state) == ([amount], "live")


def test_conversion_holds_no_retired_generation(host, nested):
    host.write("fraud.py", configured(classes=nested))
    for amount in range(3):
        host.write("fraud.toml", f"max_amount = {amount}\nmode = 'fast'\n[[rules]]\nname = 'a'")
    wait_until(lambda: gc.collect() >= 0 and plugin(host, "fraud").lingering == 0)
    assert plugin(host, "fraud").generation == 4


def test_a_model_keeps_its_aliases_validators_and_extra_keys(host, greet):
    needs("pydantic")
    model = """
        import pydantic
        class Limits(pydantic.BaseModel, extra="allow"):
            max_amount: int = pydantic.Field(alias="ceiling")
            name: typing.Annotated[str, pydantic.AfterValidator(str.upper)]
    """
    host.write("fraud.toml", "ceiling = '7'\nname = 'a'\nmore = 1", sync=False)
    host.write("fraud.py", configured("limits.model_dump()", model.rstrip(" ")))
    assert greet() == [{"max_amount": 7, "name": "A", "more": 1}]


def test_annotations_that_are_text(host, greet):
    host.write("fraud.toml", "window.seconds = 2", sync=False)
    source = configured("limits.window.seconds", NESTED)
    host.write("fraud.py", f"from __future__ import annotations\n{source}")
    assert greet() == [2.0]


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (configured(classes="class Limits:\n    max_amount: int = 1\n"), "put @dataclass above"),
        (configured(classes=f"{LIMITS}Limits = Limits()\n"), "not config(Limits())"),
        (configured(classes=one_field("'Absent'")), "define or import each class"),
        (configured(classes=one_field("complex")), "convert it in __post_init__"),
    ],
    ids=["plain", "instance", "undefined", "unknown"],
)
def test_a_class_that_cannot_be_filled_gets_advice(host, source, advice):
    host.write("fraud.toml", "value = 'a'", sync=False)
    host.write("fraud.py", source)
    assert advice in problem(host).message


@pytest.mark.process
def test_the_library_is_imported_only_for_a_class(tmp_path):
    program = """
        import pathlib, sys, hotplug
        def show(): print(sorted({"msgspec", "pydantic"} & set(sys.modules)))
        host = hotplug.start(watch=False)
        show()
        pathlib.Path("later.py").rename("plugins/later.py")
        host.sync()
        show()
    """
    write(tmp_path / "app.py", program)
    write(tmp_path / "plugins/a.py", "import hotplug\nhotplug.config(), hotplug.read_text('a.py')")
    write(tmp_path / "later.py", configured())
    done = run("app.py", command=[sys.executable], cwd=tmp_path)
    assert done.stdout.splitlines() == ["[]", "['msgspec']"], done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_type_checkers_see_the_class(checker, tmp_path):
    needs("pydantic")
    path = ROOT / "tests/typing/configuration.py"
    options = {"mypy": ["--cache-dir", tmp_path], "pyright": ["--pythonpath", sys.executable]}
    command, offline = [sys.executable, "-m", checker], {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    done = run(*options[checker], path, cwd=ROOT, command=command, env=offline)
    rejected = set(map(int, re.findall(r"\.py:(\d+)[: \d-]* error", done.stdout)))
    lines = enumerate(path.read_text().splitlines(), 1)
    assert rejected == {number for number, line in lines if line.endswith("# caught")}, done.stdout
