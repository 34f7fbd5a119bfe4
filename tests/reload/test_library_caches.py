"""Libraries that remember code or classes must not answer with another generation's."""

import pytest

from support.common import answering, needs

HINTED = """
import typing
from typing import List, Optional
class Item:
    X = {}
def handle(items: {}): ...
def hinted():
    return typing.get_args(typing.get_type_hints(handle)["items"])[0]
"""


@pytest.mark.parametrize("hint", ["List['Item']", "Optional['Item']", "\"List['Item']\""])
def test_a_quoted_hint_names_the_class_of_its_own_generation(host, greet, hint):
    for number in (1, 2):
        host.write("a.py", answering("hinted().X", HINTED.format(number, hint)))
        assert greet() == [number]
    host.write("a.py", HINTED.format(3, hint) + "hinted()\n1 / 0")
    assert greet() == [2]


def test_two_plugins_with_the_same_quoted_hint_keep_apart(host, greet):
    for name in "ab":
        host.write(f"{name}.py", answering("hinted().X", HINTED.format(repr(name), "List['Item']")))
    assert greet() == ["a", "b"]


def check_rollbacks(host, greet, above):
    def save(factor):
        host.write(
            "a.py", answering("scale(1)", f"{above}\ndef scale(x):\n    return x * {factor}")
        )

    for factor in (1000, 2000):
        save(factor)
        assert greet() == [factor]
    host.rollback("a")
    assert greet() == [1000]
    save(3000)
    host.rollback("a")
    assert greet() == [1000]
    host.reload("a")
    assert greet() == [3000]


@pytest.mark.slow
def test_numba_caches_the_code_that_was_loaded(host, greet):
    needs("numba")
    check_rollbacks(host, greet, "import numba\n@numba.njit(cache=True)")


@pytest.mark.slow
def test_numba_follows_a_helper_whose_value_it_compiled_in(host, greet):
    needs("numba")
    above = "import numba\nfrom _util import X\n@numba.njit(cache=True)\ndef get():\n    return X"
    host.write("a.py", answering("get()", above))
    for number in (1, 2):
        host.write("_util.py", f"X = {number}")
        assert greet() == [number]


@pytest.mark.slow
def test_joblib_caches_the_results_of_the_code_that_was_loaded(host, greet, tmp_path):
    above = f"import joblib\n@joblib.Memory({str(tmp_path / 'cache')!r}, verbose=0).cache"
    check_rollbacks(host, greet, above)
