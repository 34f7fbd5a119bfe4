"""The table of layers that `around`, adoption and the tracer share."""

import asyncio
import functools
import inspect
import pickle

import cloudpickle
from hypothesis import given
from hypothesis import strategies as st

from hotplug.patching import layers as patching


def test_a_function_pickled_by_value_travels_unwrapped():
    def own(value=1):
        return value

    layer = patching.add_layer(own, lambda inner: lambda: "wrapped")
    travelled = pickle.loads(cloudpickle.dumps(own))
    layer.remove()
    assert travelled() == 1


def test_a_function_can_change_its_kind_beneath_a_layer():
    def own():
        return "plain"

    async def other():
        return "awaited"

    layer = patching.add_layer(own, lambda inner: inner)
    patching.set_code(own, other.__code__)
    assert asyncio.run(own()) == "awaited"
    layer.remove()
    assert own.__code__ is other.__code__


@given(st.lists(st.integers(0, 4), max_size=20))
def test_layers_come_and_go_in_any_order(toggles):
    def own():
        return []

    code, layers = own.__code__, {}
    for key in toggles:
        if key in layers:
            layers.pop(key).remove()
        else:
            layers[key] = patching.add_layer(own, lambda inner, key=key: lambda: [*inner(), key])
        assert own() == list(layers)
        assert (own.__code__ is code) == (not layers)
    for layer in layers.values():
        layer.remove()


def test_a_layer_leaves_alone_what_the_program_sets_meanwhile():
    def own(): ...

    layer = patching.add_layer(own, lambda inner: inner)
    assert patching.decorated(own) is None
    functools.update_wrapper(own, print)
    own.__signature__ = signature = inspect.Signature()
    layer.remove()
    assert (patching.decorated(own), own.__signature__) == (print, signature)


def test_assigned_annotations_and_a_later_decorator_keep_their_signatures():
    def own(value): ...

    own.__annotations__ = {"value": int}
    attributes = dict(vars(own))
    layer = patching.add_layer(own, lambda inner: inner)
    decorator = functools.wraps(own)(lambda *args: None)
    assert {str(inspect.signature(each)) for each in (own, decorator)} == {"(value: int)"}
    layer.remove()
    assert (vars(own), vars(decorator)) == (attributes, {"__wrapped__": own})
