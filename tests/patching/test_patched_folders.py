"""Which files are patched, against which source, and who may write to them."""

import importlib
import os
import sys

import pytest

import hotplug

from support.common import saying, stays, wait_until, write

ONE = "def f(): return 1\n"


@pytest.mark.parametrize("poll", [False, True])
def test_a_watching_host_applies_saves_by_writing_and_by_renaming(unstarted, poll):
    events = []
    unstarted.start(watch=True, poll=poll).subscribe(events.append)
    app = unstarted.load("app", ONE)
    unstarted.save("app", "1", "2")
    wait_until(lambda: app.f() == 2)
    write(unstarted.folder / "app.tmp", "def f(): return 3\n").replace(unstarted.path("app"))
    wait_until(lambda: len(events) == 2)
    assert app.f() == 3
    assert [(each.kind, each.generation) for each in events] == [("patched", 1), ("patched", 2)]
    assert events[0].plugin.endswith("app.py")


def test_a_module_that_was_imported_before_the_host_started_is_patched(unstarted):
    app = unstarted.load("app", "RATE = 1\ndef f(): return RATE\n")
    assert unstarted.start().status().patches == []
    unstarted.patch("app", "= 1", "= 2", "return RATE", "return RATE * 5")
    assert app.f() == 10


def test_a_body_that_changed_before_the_host_started_is_patched_at_once(unstarted):
    app = unstarted.load("app", "def f(): return 1\nclass A:\n    def g(self): return 1\n")
    unstarted.save("app", "return 1", "\n        return 22")
    unstarted.start().sync()
    assert (app.f(), app.A().g(), unstarted.status("app").state) == (22, 22, "patched")


@pytest.mark.parametrize("has_bytecode", [True, False])
def test_another_change_before_the_host_started_is_reported(unstarted, has_bytecode):
    sys.dont_write_bytecode = not has_bytecode
    app = unstarted.load("app", "RATE = 1\nTWICE = RATE * 2\n" + ONE)
    unstarted.save("app", "RATE = 1", "RATE = 22")
    unstarted.start().sync()
    assert (unstarted.status("app").problem.reason, app.RATE) == ("restart-needed", 1)


def test_a_module_that_the_program_reloads_is_compared_with_its_new_source(project):
    app = project.load("app", "class A: pass\n" + ONE)
    project.refuses("app", "class A", "class B")
    importlib.reload(app)
    project.patch("app", "return 1", "return 2")
    assert app.f() == 2


def test_environments_plugins_and_files_that_are_not_imported_are_left_out(
    unstarted, make_host, monkeypatch
):
    write(unstarted.folder / "env/pyvenv.cfg", "")
    monkeypatch.syspath_prepend(write(unstarted.folder / "env/lib/vendored.py", ONE).parent)
    unstarted.write("unused", ONE)
    host = make_host("project/plugins", patch=[unstarted.folder])
    host.start()
    vendored = importlib.import_module("vendored")
    for text in ("one", "two"):
        host.write("hello.py", saying(text))
    for name in ("unused", "env.lib.vendored"):
        unstarted.save(name, "1", "2")
    host.sync()
    assert (vendored.f(), host.status().patches) == (1, [])
    assert host.status().plugin("hello").generation == 2


@pytest.mark.parametrize("exposed", ["", "shop", "shop/app.py"])
def test_what_any_user_can_write_to_is_not_patched(project, exposed):
    project.write("shop.__init__", "")
    app = project.load("shop.app", ONE)
    mode = (path := project.folder / exposed).stat().st_mode
    path.chmod(mode | 0o002)
    assert "chmod" in project.refuses("shop.app", "1", "2", reason="untrusted").message
    assert app.f() == 1
    path.chmod(mode)
    project.host.sync()
    assert app.f() == 2


def test_world_writable_folders_can_be_allowed(unstarted):
    unstarted.folder.chmod(0o777)
    unstarted.start(allow_world_writable=True)
    app = unstarted.load("app", ONE)
    unstarted.patch("app", "1", "2")
    assert app.f() == 2


def test_patching_is_refused_with_allowed_signers(unstarted, tmp_path):
    with pytest.raises(hotplug.UsageError, match="unsigned saves"):
        unstarted.start(allowed_signers=write(tmp_path / "signers", ""))


def test_a_folder_that_does_not_exist_is_refused(make_host, tmp_path):
    with pytest.raises(hotplug.UsageError, match="is not a folder"):
        make_host(patch=[tmp_path / "scr"]).start()


def test_a_stopped_host_patches_no_more_and_leaves_no_finder_or_descriptor(unstarted):
    before = len(os.listdir("/dev/fd"))
    host = unstarted.start(watch=True)
    app = unstarted.load("app", ONE)
    unstarted.patch("app", "1", "2")
    host.stop()
    unstarted.save("app", "2", "3")
    stays(lambda: app.f() == 2, 0.2)
    assert not [each for each in sys.meta_path if "inplace" in type(each).__module__]
    assert len(os.listdir("/dev/fd")) <= before
