"""`hotplug new` copies a hook point's annotations, and writes the imports that they need."""

import sys

import pytest

from support.common import run, states, write
from support.operating import command

HOOKS = """
import collections.abc, datetime as dt, time
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Literal

import hotplug

if TYPE_CHECKING:
    from .models import Order

Rates = dict[str, float]

@hotplug.hookpoint(firstresult=True)
def price(
    order: "list[Order]", rates: Rates, day: Annotated[dt.date, "a day"],
    *, mode: Literal["a"] = "a"
) -> Decimal:
    return Decimal(0)

@hotplug.hookpoint
async def audit(lines: collections.abc.Sequence[str], plain=1) -> str | None: ...

def main():
    print("running")
    time.sleep(600)
"""
WRITTEN = """\
from __future__ import annotations

import collections.abc
import datetime as dt
from decimal import Decimal
from typing import TYPE_CHECKING, Literal

from hotplug import hookimpl

if TYPE_CHECKING:
    from shop.hooks import Rates
    from shop.models import Order


@hookimpl
def price(order: list[Order], rates: Rates, day: dt.date, *, mode: Literal['a']) -> Decimal | None:
    return None  # None is no answer


@hookimpl
async def audit(lines: collections.abc.Sequence[str], plain) -> str | None:
    return None  # None is no answer
"""


@pytest.mark.parametrize("is_running", [False, True], ids=["from-source", "from-a-host"])
@pytest.mark.long
def test_the_new_plugin_is_annotated_and_loads(launch, tmp_path, monkeypatch, is_running):
    write(tmp_path / "shop/__init__.py", "")
    write(tmp_path / "shop/models.py", "class Order: ...")
    write(tmp_path / "shop/hooks.py", HOOKS)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere if is_running else tmp_path)
    if is_running:
        launch("serve", "shop.hooks:main").prints("running")
    assert command("new", "sale", "--hook", "price", "--hook", "audit").exit_code == 0
    assert (tmp_path / "plugins/sale.py").read_text() == WRITTEN
    if is_running:
        assert command("reload").exit_code == 0
    else:
        checker = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable]
        offline = {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
        done = run("plugins/sale.py", cwd=tmp_path, command=checker, env=offline)
        assert done.stdout.startswith("0 errors"), done.stdout


def test_annotations_that_cannot_be_imported_are_left_out(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    declaration = "import hotplug\nclass Item: ...\n@hotplug.hookpoint\ndef {}"
    write(tmp_path / "a.py", declaration.format("one(x: Item, y: Absent, z: 'no type'): ..."))
    write(tmp_path / "b.py", declaration.format("two(x: Item, y: int) -> None: ..."))
    assert command("new", "both", "--hook", "one", "--hook", "two").exit_code == 0
    written = (host.folder / "both.py").read_text()
    assert "def one(x: Item, y, z):" in written and "def two(x, y: int) -> None:" in written
    assert "from a import Item" in written and "from b" not in written
    assert host.reload() and states(host) == {"both": "live"}
