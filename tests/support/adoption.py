"""What the tests of adoption share: a program with pluggy hooks, and sources of plugins."""

import pluggy
import pytest

hookspec, hookimpl = pluggy.HookspecMarker("shop"), pluggy.HookimplMarker("shop")


HEAD = "import hotplug, pluggy, probe\nhookimpl = pluggy.HookimplMarker('shop')\n"


class Specs:
    @hookspec
    def label(self, item): ...

    @hookspec(firstresult=True)
    def price(self, item, currency="eur"): ...

    @hookspec(historic=True)
    def opened(self, number): ...


class Builtin:
    @hookimpl
    def label(self, item):
        return "own"


class Subclass(pluggy.PluginManager):
    def __init__(self, project):
        super().__init__(project)
        self.calls = 0

    def _hookexec(self, *arguments):
        self.calls += 1
        return super()._hookexec(*arguments)


def new_manager(kind=pluggy.PluginManager, project="shop"):
    manager = kind(project)
    manager.add_hookspecs(Specs if project == "shop" else other_specs(project))
    manager.register(Builtin(), "builtin")
    return manager


def other_specs(project):
    return type("Specs", (), {"label": pluggy.HookspecMarker(project)(lambda item: None)})


def impl(result, hook="label(item)", options=""):
    return f"{HEAD}@hookimpl({options})\ndef {hook}:\n    return {result}\n"


@pytest.fixture
def host(make_host, manager):
    """Imported where it is wanted: in `conftest.py` it would also be the host of `around`."""
    return make_host(adopt="shop").start()
