"""`adopt` with a `group`: installed packages."""

import importlib
import importlib.util
import shutil
import sys

import pytest

from support.adoption import impl
from support.common import (
    plugin,
    states,
    write,
)

pytestmark = pytest.mark.usefixtures("probe")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out the package `shop-extra` as an installer does, in a folder on `sys.path`."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def lay_out(version, source):
        for old in site.glob("*.dist-info"):
            shutil.rmtree(old)
        info = site / f"shop_extra-{version}.dist-info"
        write(site / "shop_extra.py", source)
        write(info / "METADATA", f"Metadata-Version: 2.1\nName: shop-extra\nVersion: {version}\n")
        write(info / "entry_points.txt", "[shop]\nextra = shop_extra\n")
        write(info / "INSTALLER", "pip\n")
        write(info / "RECORD", f"shop_extra.py,,\n{info.name}/INSTALLER,,\n{info.name}/RECORD,,\n")
        importlib.invalidate_caches()

    yield lay_out
    sys.modules.pop("shop_extra", None)


def test_a_package_installed_later_joins_once_and_is_upgraded(make_host, manager, install, probe):
    def versions():
        return [(d.project_name, d.version) for _, d in manager.list_plugin_distinfo()]

    probe.name = lambda: "own"
    wrapper = "@hotplug.around('probe:name')\ndef wrapper(call): return call() + '!'\n"
    host = make_host(adopt="shop", group="shop").start()
    install("1.0", impl(1) + wrapper)
    host.sync()
    assert manager.load_setuptools_entrypoints("shop") == 0
    assert (manager.hook.label(item=0), probe.name()) == ([1, "own"], "own!")
    install("2.0", impl(22))
    assert versions() == [("shop-extra", "1.0")]
    host.sync()
    assert (manager.hook.label(item=0), probe.name()) == ([22, "own"], "own")
    assert versions() == [("shop-extra", "2.0")]


@pytest.mark.parametrize("how", ["entry point", "by hand", "after the start"])
def test_a_package_that_the_program_loaded_is_not_doubled(make_host, manager, install, how):
    install("1.0", impl(1))
    if how == "by hand":
        manager.register(importlib.import_module("shop_extra"), "another name")
    elif how == "entry point":
        manager.load_setuptools_entrypoints("shop")
    importlib.import_module("shop_extra")
    host = make_host(adopt="shop", group="shop").start()
    if how == "after the start":
        assert manager.load_setuptools_entrypoints("shop") == 1
    assert (manager.hook.label(item=0), len(manager.get_plugins())) == ([1, "own"], 2)
    assert (states(host), plugin(host, "extra").uncalled) == ({"extra": "live"}, [])
    install("2.0", impl(22))
    host.sync()
    assert plugin(host, "extra").problem.reason == "restart-needed"
    assert manager.hook.label(item=0) == [1, "own"]
