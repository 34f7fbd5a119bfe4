"""Packages installed, upgraded and removed under a running program, by real pip and uv, offline."""

import fcntl
import shutil
import zipfile

import pytest

from support.common import ROOT, answering, saying, stays, write
from support.installs import Scratch

BACKENDS = {
    "hatchling": 'build-backend = "hatchling.build"',
    "setuptools": 'build-backend = "setuptools.build_meta"\n[tool.setuptools]\npackages = ["acme"]',
}


def package(number):
    """Its result shows whether a late import and an early one are of the same version."""
    late = "def late():\n    from acme.sub import LATE\n    return LATE"
    return {
        "acme/__init__.py": answering("EARLY, late(), __name__", f"from .core import *\n{late}"),
        "acme/core.py": f"EARLY = {number}",
        "acme/sub.py": f"LATE = {number}",
    }


def result(number):
    return str([(number, number, "acme")])


@pytest.fixture
def env(tmp_path, launch):
    return Scratch(tmp_path, launch)


@pytest.mark.long
@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_a_wheel_is_installed_upgraded_and_removed(env, tool):
    served = env.serve()
    for number in (1, 2, 3):
        env.tool(tool, "install", "--upgrade", env.wheel(package(number), number))
        served.prints(result(number))
    assert env.plugins()["shiny"]["generation"] == 3
    env.tool(tool, "uninstall", "acme")
    served.prints("[]")
    assert served.out == ["[]", result(1), result(2), result(3), "[]"]
    assert "fail" not in served.stderr
    assert env.ask("[name for name in sys.modules if 'acme' in name]") == []


@pytest.mark.long
@pytest.mark.parametrize(("tool", "backend"), [("pip", "setuptools"), ("uv", "hatchling")])
def test_an_editable_install_reloads_on_save(env, tool, backend):
    source = env.folder / "source"
    for path, text in package(1).items():
        write(source / path, text)
    project = '[project]\nname = "acme"\nversion = "1"\nentry-points.hotplug.shiny = "acme"'
    write(
        source / "pyproject.toml", f"{project}\n[build-system]\nrequires = []\n{BACKENDS[backend]}"
    )
    served = env.serve()
    env.tool(tool, "install", "--editable", source)
    served.prints(result(1))
    write(source / "acme/sub.py", "LATE = 2")
    served.prints("[(1, 2, 'acme')]")
    write(source / "acme/sub.py", "LATE = 1 / 0")
    served.logs("shiny: reload failed, generation 2 keeps serving\n  source/acme/sub.py:1")
    env.tool(tool, "uninstall", "acme")
    served.prints("[]")
    assert served.out == ["[]", result(1), "[(1, 2, 'acme')]", "[]"]


def test_found_at_start_and_replaced_by_a_folder_plugin(env):
    env.install(package(1))
    served = env.serve()
    assert env.plugins()["shiny"]["source"] == str(env.site / "acme" / "__init__.py")
    path = write(env.folder / "plugins" / "shiny.py", saying("local"))
    served.prints("local")
    path.unlink()
    served.prints(result(1))
    assert served.out == [result(1), "['local']", result(1)]
    standard = "type(__import__('importlib.metadata').metadata.distribution('acme')).__module__"
    assert env.ask(standard) == "importlib.metadata"
    assert env.serve("--no-group").out == env.serve("--group", "other").out == ["[]"]


@pytest.mark.long
def test_a_half_finished_install_is_never_loaded(env):
    served = env.serve()
    with zipfile.ZipFile(env.wheel(package(1))) as archive:
        for name in set(archive.namelist()) - {"acme/core.py"}:
            archive.extract(name, env.site)
        stays(lambda: served.out == ["[]"], 1)
        with (env.folder / "env" / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            archive.extract("acme/core.py", env.site)
            write(env.site / "acme-1.dist-info" / "INSTALLER", "uv")
            stays(lambda: served.out == ["[]"], 0.6)
    served.prints(result(1))
    assert "fail" not in served.stderr


def test_broken_metadata_hides_no_other_package(env):
    env.install(package(1))
    env.install({"other.py": "x = 1"}, name="other", points="lost = nowhere")
    write(env.site / "broken-1.dist-info" / "entry_points.txt", "[hotplug]\nno equals sign\n")
    (env.site / "binary-1.dist-info").mkdir()
    (env.site / "binary-1.dist-info" / "entry_points.txt").write_bytes(b"[hotplug]\n\xff\xfe = x")
    served = env.serve()
    assert served.out == [result(1)]
    assert "no such module is installed" in env.plugins()["lost"]["problem"]["message"]
    assert served.stderr.count("cannot read entry_points.txt") == 2


def test_entry_points_share_their_package_and_keep_its_values(env):
    def files(number):
        counter = "import hotplug\nSTATE = hotplug.keep('state', list)\nSTATE.append(1)"
        method = "class B:\n    @hookimpl\n    def greet(self): return LOADS\nb = B()"
        return {
            "acme/x/__init__.py": counter,
            "acme/x/a.py": answering(number),
            "acme/x/b.py": "import acme.x\nfrom hotplug import *\n"
            f"LOADS = len(acme.x.STATE)\n{method}",
        }

    served = env.serve()
    for number in (1, 2):
        env.install(files(number), number, points="a = acme.x.a\nb = acme.x.b:b")
        served.prints(str([number, number]))
    assert served.out == ["[]", "[1, 1]", "[2, 2]"]


@pytest.mark.parametrize("why", ["compiled", "the program's own"])
def test_what_cannot_be_reloaded_needs_a_restart(env, why):
    extra = {"acme/speed.so": "never imported"} if why == "compiled" else {}
    if not extra:
        write(env.folder / "app.py", "import acme\n" + (env.folder / "app.py").read_text())
    env.install(package(1) | extra)
    served = env.serve()
    env.install(package(2) | extra, 2)
    status = env.plugins()["shiny"]
    assert (status["state"], status["problem"]["reason"]) == ("stale", "restart-needed")
    assert served.out == [result(1)]


@pytest.mark.long
def test_the_example_package(env):
    source = shutil.copytree(ROOT / "examples" / "installable", env.folder / "source")
    served = env.serve()
    env.tool("pip", "install", source)
    served.prints("['Bonjour, world']")


def test_a_package_that_the_program_imports_later_is_its_own_too(env):
    env.install(package(1))
    write(env.folder / "late.py", "import acme")
    served = env.serve()
    env.ask("__import__('late') and None")
    env.install(package(2), 2)
    assert env.plugins()["shiny"]["problem"]["reason"] == "restart-needed"
    assert served.out == [result(1)]
