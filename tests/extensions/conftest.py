import gc
import importlib
import sys

import pytest

from support.adoption import new_manager
from support.around import SHOP
from support.common import write


@pytest.fixture
def manager():
    gc.collect()  # the managers of earlier tests
    return new_manager()


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Writes a module of the program. It is forgotten after the test."""
    folder, before = tmp_path / "program", set(sys.modules)
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)

    def add(path, source):
        write(folder / path, source)
        importlib.invalidate_caches()

    yield add
    for name in set(sys.modules) - before:
        if name.startswith(("shop", "depot")):
            del sys.modules[name]


@pytest.fixture
def shop(program):
    program("shop.py", SHOP)
    return importlib.import_module("shop")
