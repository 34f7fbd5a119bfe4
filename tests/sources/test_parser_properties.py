"""The parsers that read outside bytes either accept them or refuse them in their own way."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotplug.sources.signing import manifest

from parsers import PARSERS


@st.composite
def damaged(draw, parser):
    data = draw(st.sampled_from(parser.samples))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        piece = draw(st.sampled_from(parser.words) | st.binary(max_size=3))
        data = data[:start] + piece + data[start + draw(st.integers(0, 6)) :]
    return data


@pytest.mark.parametrize("name", PARSERS)
def test_damaged_input_is_accepted_or_refused(name):
    parser, outcomes = PARSERS[name], set()
    assert all(map(parser.check, parser.samples))

    @settings(max_examples=parser.examples)
    @given(damaged(parser))
    def check(data):
        outcomes.add(parser.check(data))

    check()
    assert outcomes == {True, False}


@pytest.mark.parametrize("pattern", [f"a{{{10**30}}}", "(" * 3000], ids=["count", "depth"])
def test_a_pattern_too_large_to_compile_is_a_mistake_in_the_file(pattern):
    assert not PARSERS["config"].check(f"pattern = '{pattern}'".encode())


def test_a_number_too_long_to_spell_out_is_a_mistake_in_the_file():
    assert not PARSERS["config"].check(b"max_amount = 0x" + b"f" * 5000)


ODD_VALUES = [None, True, 0, -1, 1e30, 10**400, float("nan"), "", "x", [], [1], [[]], {}, {"a": 1}]


def with_one_value_replaced(value):
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: other} for other in with_one_value_replaced(item))
    elif isinstance(value, list):
        for n, item in enumerate(value):
            yield from ([*value[:n], it, *value[n + 1 :]] for it in with_one_value_replaced(item))


@pytest.mark.parametrize("name", ["cache", "state", "overrides", "counts"])
@pytest.mark.long
def test_a_stored_value_of_another_type_is_accepted_or_refused(name):
    parser = PARSERS[name]
    changed = with_one_value_replaced(json.loads(parser.samples[0]))
    assert {parser.check(json.dumps(each).encode()) for each in changed} == {True, False}


NAMES = st.binary(min_size=1, max_size=6).filter(
    lambda name: name not in (b".", b"..") and not set(name) & set(b"/\0")
)
PATHS = st.lists(NAMES, min_size=1, max_size=3).map(b"/".join).map(os.fsdecode)


@given(st.dictionaries(PATHS, st.binary(min_size=32, max_size=32).map(bytes.hex), max_size=4))
def test_any_file_name_survives_a_manifest(sums):
    assert manifest.parse(manifest.render(sums)) == sums
