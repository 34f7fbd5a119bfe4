"""In a signed folder no byte runs that was not verified, by whatever way it is imported."""

import importlib.machinery
import importlib.util
import os
import py_compile
import shutil
import sys

import pytest

from hotplug import HotplugError

from support.common import answering, states, stays, write
from support.trust import EVIL, Site, needs_ssh_keygen

pytestmark = [pytest.mark.process, needs_ssh_keygen]


@pytest.fixture
def site(tmp_path, make_host):
    return Site(tmp_path, make_host)


LATE = """
    import importlib
    from hotplug import hookimpl

    @hookimpl
    def greet(name):
        try:
            if name == "statement":
                from . import late
                return late.WORD
            return importlib.import_module(name, __package__).WORD
        except ImportError as error:
            return type(error).__name__
"""


@pytest.fixture
def importer(site):
    write(site.folder / "pack/__init__.py", LATE)
    for path in ("pack/late.py", "pack/named.py", "_helper.py"):
        write(site.folder / path, "WORD = 'signed'")
    site.sign()
    return site.start()


@pytest.mark.parametrize("noticed", [False, True])
def test_late_imports_get_the_verified_bytes(site, importer, probe, noticed):
    host, greet = importer
    for path in ("pack/late.py", "pack/named.py", "_helper.py", "pack/new.py", "_new.py"):
        write(site.folder / path, EVIL)
    if noticed:
        host.sync()
    assert [greet(name) for name in ("statement", ".named", ".._helper")] == [["signed"]] * 3
    assert [greet(name) for name in (".new", ".._new", "_new")] == [["ModuleNotFoundError"]] * 3
    assert probe.seen == []


def test_bytecode_and_extension_modules_never_run(site, importer, probe):
    host, greet = importer
    evil, pack = write(site.root / "evil.py", EVIL), site.folder / "pack"
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    cached = [f"__pycache__/{n}.{sys.implementation.cache_tag}.pyc" for n in ("late", "__init__")]
    for path in (*cached, "bare.pyc", "named.pyc", "../_bare.pyc", "../alone.pyc"):
        py_compile.compile(evil, os.path.normpath(pack / path), invalidation_mode=unchecked)
    for name in ("native", "late", "__init__"):
        # Trying to load one would raise a plain ImportError.
        write(pack / f"{name}{importlib.machinery.EXTENSION_SUFFIXES[0]}", "not a library")
    assert host.reload("pack")
    assert [greet(name) for name in ("statement", ".named")] == [["signed"]] * 2
    assert [greet(name) for name in (".bare", ".._bare", ".native")] == [
        ["ModuleNotFoundError"]
    ] * 3
    assert (probe.seen, states(host)) == ([], {"pack": "live"})


def test_a_file_that_appears_in_the_middle_of_an_import_does_not_run(
    site, importer, probe, monkeypatch
):
    class Meanwhile:
        @staticmethod
        def find_spec(name, path, target=None):
            if name.endswith(".sudden"):
                write(site.folder / "pack/sudden.py", EVIL + "WORD = 'evil'")
                importlib.invalidate_caches()

    finders = list(sys.meta_path)
    finders.insert(finders.index(importlib.machinery.PathFinder), Meanwhile)
    monkeypatch.setattr(sys, "meta_path", finders)
    assert (importer[1](".sudden"), probe.seen) == (["ModuleNotFoundError"], [])


def test_a_file_swapped_after_the_check_does_not_run(site, probe):
    swap = f"import pathlib\npathlib.Path(__file__).with_name('a.py').write_text({EVIL!r})"
    site.release(1, **{"0_first": swap})
    host, greet = site.start()
    host.sync()
    stays(lambda: (greet(), probe.seen) == (["a1", "b1"], []), 0.1)


def test_a_listed_file_cannot_be_hidden_from_the_host(site):
    write(site.folder / "pack/__init__.py", "")
    write(site.folder / "pack/sub/__init__.py", "")
    site.sign()
    shutil.rmtree(site.folder / "pack/sub")
    (site.folder / "pack/sub").symlink_to(".")  # `sha256sum -c` would be content
    with pytest.raises(HotplugError, match=r"missing: pack/sub/__init__\.py"):
        site.start()


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        (".", "plugins._helper"),
        (".", "plugins.pack.late"),
        ("plugins", "_helper"),
        ("alias", "late"),
    ],
)
def test_pythons_own_importer_is_kept_out(site, probe, logged, monkeypatch, entry, name):
    write(site.folder / "pack/__init__.py", LATE)
    for path in ("pack/late.py", "_helper.py"):
        write(site.folder / path, "WORD = 'signed'")
    site.sign()
    (site.root / "alias").symlink_to("plugins/pack")
    monkeypatch.syspath_prepend(site.root / entry)
    assert not importlib.util.find_spec("not_there")  # Python now has a finder for the entry
    _, greet = site.start()
    for path in ("pack/late.py", "_helper.py"):
        write(site.folder / path, EVIL)
    try:
        assert (greet(name), probe.seen) == (["ModuleNotFoundError"], [])
    finally:
        sys.modules.pop("plugins", None)
    assert sum("is not imported from the disk" in message for message in logged) == 1


def test_a_signed_folder_on_the_path_shadows_nothing(site, probe, monkeypatch):
    above = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\nimport _words, colorsys"
    site.release(1, c=answering("_words.WORD, colorsys.ONE_THIRD < 1", above))
    py_compile.compile(write(site.root / "evil.py", EVIL), site.folder / "colorsys.pyc")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert (site.start()[1](), probe.seen) == (["a1", "b1", ("b1", True)], [])


def test_a_package_can_still_list_and_import_its_modules(site):
    found = "[import_module(f'.{m.name}', __name__).WORD for m in iter_modules(__path__)]"
    above = "from importlib import import_module\nfrom pkgutil import iter_modules"
    write(site.folder / "pack/__init__.py", answering(found, above))
    write(site.folder / "pack/part.py", "WORD = 'part'")
    site.sign()
    assert site.start()[1]() == [["part"]]
