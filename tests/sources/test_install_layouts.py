"""Entry points in the layouts that older tools, container images and namespaces leave."""

import compileall
import shutil
import sys
import sysconfig
import zipfile

import pytest

from support.common import ROOT, answering, saying, wait_until, write
from support.installs import Scratch

PKGUTIL = "__path__ = __import__('pkgutil').extend_path(__path__, __name__)\n"
POINTS = "[hotplug]\nshiny = acme\n"


@pytest.fixture
def env(tmp_path, launch):
    return Scratch(tmp_path, launch)


def develop(env):
    """Leave what `setup.py develop` leaves, in its order."""
    source = env.folder / "source"
    write(source / "acme.py", saying("one"))
    write(source / "acme_tools.egg-info/PKG-INFO", "Name: acme-tools\nVersion: 1\n")
    write(source / "acme_tools.egg-info/entry_points.txt", POINTS)
    write(source / "former.egg-info/entry_points.txt", "[hotplug]\nformer = acme\n")
    write(env.site / "acme-tools.egg-link", f"{source}\n.")
    write(env.site / "easy-install.pth", f"{source}\n")
    return source


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_legacy_editable_install(env, when):
    if when == "before":
        source, served = develop(env), env.serve()
    else:
        served, source = env.serve(), develop(env)
    served.prints("['one']")
    write(source / "acme.py", saying("two"))
    served.prints("['two']")
    (env.site / "acme-tools.egg-link").unlink()
    wait_until(lambda: served.out[-1] == "[]")


def test_an_unpacked_egg(env):
    egg = env.site / "acme-1-py3.11.egg"
    write(egg / "acme.py", saying("one"))
    write(egg / "EGG-INFO/entry_points.txt", POINTS)
    write(env.site / "easy-install.pth", f"./{egg.name}\n")
    assert env.serve().out == ["['one']"]


def test_entry_points_in_a_zip_file_are_reported(env):
    with zipfile.ZipFile(env.site / "acme-1-py3.11.egg", "w") as archive:
        archive.writestr("EGG-INFO/entry_points.txt", POINTS)
    write(env.site / "easy-install.pth", "./acme-1-py3.11.egg\n")
    env.serve().logs("acme-1-py3.11.egg: plugins in a zip file are not loaded")


@pytest.mark.parametrize("deleted", ["tests", "benchmarks", "sources"])
def test_a_slimmed_image(env, deleted):
    extras = {"acme/tests/test_a.py": "", "acme/benchmarks/a.py": ""}
    env.install({"acme/__init__.py": saying("one")} | extras)
    if deleted == "sources":
        compileall.compile_dir(env.site / "acme", legacy=True, quiet=1)
        for path in (env.site / "acme").rglob("*.py"):
            path.unlink()
    else:
        shutil.rmtree(env.site / "acme" / deleted)
    assert env.serve().out == ["['one']"]


def test_a_slimmed_image_says_what_it_cannot_import(env):
    env.install({"acme/__init__.py": "import acme.core", "acme/core.py": ""})
    (env.site / "acme/core.py").unlink()
    env.serve()
    assert "acme.core" in env.plugins()["shiny"]["problem"]["message"]


@pytest.mark.parametrize("init", [None, PKGUTIL, PKGUTIL + "def helper(): ..."])
def test_a_namespace_package_in_two_folders(env, init):
    def install(number):
        files = {
            "acme/plug.py": answering("core.V, util.V", "from acme import core, util"),
            "acme/util/__init__.py": f"V = {number}",
        }
        files |= {"acme/__init__.py": init} if init else {}
        env.install(files, number, points="plug = acme.plug")

    write(env.folder / "other/acme/core.py", "V = 0")
    if init:
        write(env.folder / "other/acme/__init__.py", init)
    write(env.site / "other.pth", str(env.folder / "other"))
    install(1)
    served = env.serve()
    install(2)
    served.prints("[(0, 2)]")
    assert served.out == ["[(0, 1)]", "[(0, 2)]"]
    assert list(env.plugins()) == ["plug"]
    assert "restart" not in served.stderr


def test_an_upgrade_names_another_package_that_stays_old(env):
    def install(number):
        source = answering(f"{number}, acme_lib.V", "import acme_lib")
        env.install({"acme.py": source, "acme_lib.py": f"V = {number}"}, number)

    install(1)
    served = env.serve()
    install(2)
    served.logs("acme 2 is installed, but its module acme_lib is still that of 1")


@pytest.mark.parametrize("enabled", [True, False])
def test_the_first_user_install(env, monkeypatch, enabled):
    monkeypatch.setenv("PYTHONUSERBASE", str(env.folder / "home"))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{sysconfig.get_path('purelib')}")
    monkeypatch.setenv("PYTHONNOUSERSITE", "" if enabled else "1")
    env.python = sys._base_executable
    served = env.serve()
    user_site = env.ask("__import__('site').getusersitepackages()")
    env.tool("uv", "install", "--target", user_site, env.wheel({"acme.py": saying("one")}))
    assert list(env.plugins()) == ["shiny"] * enabled
    if enabled:
        served.prints("['one']")
