"""`adopt`: what `status` and the log say."""

import types

import pytest

from support.adoption import HEAD, Builtin, hookspec, impl
from support.adoption import host as host
from support.common import (
    plugin,
    wait_until,
    write,
)

pytestmark = pytest.mark.usefixtures("probe")


def test_status_names_what_has_not_been_called_since_it_loaded(host, manager):
    host.write("a.py", impl(1) + impl(1, "price(item)"))
    assert plugin(host, "a").uncalled == plugin(host, "a").hooks == ["label", "price"]
    manager.hook.label(item=0)
    host.write("b.py", impl(1))
    assert plugin(host, "a").uncalled == ["price"]
    host.write("a.py", impl(2))
    assert plugin(host, "a").uncalled == ["label"]


@pytest.mark.long
def test_a_project_that_never_appears_is_warned_of_once(make_host, manager, logged):
    with make_host(adopt="shopp"):
        wait_until(lambda: logged)
    assert len(logged) == 1
    assert "no pluggy manager for 'shopp'" in logged[0]
    assert "did you mean 'shop'?" in logged[0]


def test_a_plugin_for_a_project_that_is_not_adopted_gets_a_hint(make_host, logged):
    host = make_host().start()
    host.write("a.py", impl(1))
    assert plugin(host, "a").unmatched == ["label"]
    assert "a: label is marked for the pluggy project 'shop'" in logged[0]
    assert "--adopt shop" in logged[0]


@pytest.mark.long
def test_names_that_appear_after_the_warning_are_listed_too(tmp_path, launch):
    source = "import pluggy, sys\nprint('up')\ninput()\npluggy.PluginManager('shop')\ninput()"
    write(tmp_path / "app.py", source)
    app = launch("serve", "--adopt", "shopp", "app.py")
    app.logs("it has made none at all")
    print(file=app.popen.stdin, flush=True)
    app.logs("it has made them for 'shop'; did you mean 'shop'?")


def test_hotplugs_own_mark_on_an_adopted_hook_gets_a_hint(host, logged):
    host.write("a.py", "from hotplug import hookimpl\n@hookimpl\ndef label(item): ...")
    wait_until(lambda: any("label is a hook of shop; use its `hookimpl`" in m for m in logged))


def test_marked_methods_get_a_hint_that_works(host, manager, logged):
    source = HEAD + "class Hooks:\n    @hookimpl\n    def label(self, item): return 1\n"
    host.write("a.py", source)
    assert plugin(host, "a").unmatched == ["Hooks.label"]
    assert "a: Hooks.label is a method, so nothing calls it" in logged[0]
    host.write("a.py", source + logged[0].split("`")[1])
    assert manager.hook.label(item=0) == [1, "own"]


def test_a_deprecated_hook_is_warned_of_once_a_generation(make_host, manager):
    deprecated = hookspec(warn_on_impl=UserWarning("old"))(lambda: None)
    manager.add_hookspecs(types.SimpleNamespace(old=deprecated))
    host = make_host(adopt="shop")
    host.write("a.py", impl(1, "old()"))
    with pytest.warns(UserWarning, match="old") as given:
        host.start()  # on this thread: a free-threaded build records no other's warnings
        manager.register(Builtin(), "late")
    assert (len(given), manager.hook.old()) == (1, [1])
