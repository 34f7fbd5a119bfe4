"""Fails if pluggy changes a private part that `extensions/adopt/pluggy_private.py` relies on."""

import inspect
import re

import pluggy
import pytest

from hotplug.extensions.adopt import pluggy_private

from support.common import ROOT

ADVICE = (
    f"pluggy {pluggy.__version__} has changed; bring extensions/adopt/pluggy_private.py in line"
)
CALLER, MANAGER = pluggy.HookCaller, pluggy.PluginManager


def test_a_hook_caller_has_the_state_that_we_copy():
    expected = {"name", "spec", "_hookexec", "_hookimpls", "_call_history"}
    assert set(CALLER.__slots__) == expected, ADVICE


@pytest.mark.parametrize(
    ("owner", "name", "parameters"),
    [
        (CALLER, "__init__", "self name hook_execute"),
        (CALLER, "_add_hookimpl", "self hookimpl"),
        (CALLER, "_remove_plugin", "self plugin"),
        (CALLER, "_apply_defaults", "self kwargs"),
        (CALLER, "_verify_all_args_are_provided", "self kwargs"),
        (CALLER, "call_historic", "self result_callback kwargs"),
        (CALLER, "call_extra", "self methods kwargs"),
        (MANAGER, "_verify_hook", "self hook hookimpl"),
        (MANAGER, "_hookexec", "self hook_name methods kwargs firstresult"),
        (pluggy.HookImpl, "__init__", "self plugin plugin_name function hook_impl_opts"),
    ],
)
def test_the_methods_that_we_call_or_replace(owner, name, parameters):
    assert hasattr(owner, name), ADVICE
    found = " ".join(inspect.signature(getattr(owner, name)).parameters)
    assert found.startswith(parameters), ADVICE


def test_our_call_does_all_that_pluggys_does():
    ours = set(pluggy_private.Caller.__call__.__code__.co_names)
    replaced = {"is_historic", "_hookimpls"}
    assert set(CALLER.__call__.__code__.co_names) - replaced <= ours, ADVICE


def test_only_the_methods_that_we_replace_touch_a_hooks_list():
    methods = {name: each for name, each in vars(CALLER).items() if inspect.isfunction(each)}
    touching = {name for name, each in methods.items() if "_hookimpls" in each.__code__.co_names}
    assert touching - {"__init__", "get_hookimpls"} <= vars(pluggy_private.Caller).keys(), ADVICE


def test_a_manager_keeps_its_plugins_and_history_where_we_look():
    class Plugin:
        @pluggy.HookspecMarker("parts")(historic=True)
        def opened(self, number): ...

    manager, plugin = MANAGER("parts"), Plugin()
    manager.add_hookspecs(Plugin)
    manager.register(plugin, "one")
    manager.hook.opened.call_historic(print, {"number": 1})
    assert pluggy_private.names_of(manager) == {"one": plugin}, ADVICE
    assert pluggy_private.history(manager.hook.opened) == [({"number": 1}, print)], ADVICE
    assert pluggy_private.is_call_loop(manager._inner_hookexec.__code__), ADVICE


def test_no_other_module_uses_a_private_part():
    private = re.compile(
        r"pluggy\._|\._(hookimpls|hookexec|name2plugin|call_history|verify_hook)\b"
    )
    sources = (ROOT / "hotplug").rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == [
        "pluggy_private.py"
    ]
