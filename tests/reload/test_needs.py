"""The PEP 723 block: a plugin waits for what it needs, and goes live by itself."""

import shlex
import sys

import pytest

from support.common import declare_greet, plugin, saying, states, wait_until, write


def needing(*lines, name="p"):
    block = "".join(f"# {line}\n" for line in ("/// script", *lines, "///"))
    return block + saying(name, f"import probe; probe.note({name!r})")


def after(name, *others):
    return needing("[tool.hotplug]", f"needs = {list(others)}", name=name)


@pytest.fixture(autouse=True)
def ran(probe):
    return probe.seen


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution on `sys.path`, as an installer would leave it."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def install(name, version="1.0", metadata=""):
        if version == "1.0":  # first, because the host imports it as soon as it is there
            monkeypatch.delitem(sys.modules, name, raising=False)
        for old in site.glob(f"{name}-*"):
            old.rename(tmp_path / old.name)
        info = tmp_path / "staged"
        write(site / f"{name}.py", f"VERSION = {version!r}")
        write(info / "METADATA", f"Name: {name}\nVersion: {version}\n{metadata}")
        write(info / "RECORD", f"{name}.py,,")
        write(info / "INSTALLER", "test")
        info.rename(site / f"{name}-{version}.dist-info")

    return install


def test_a_missing_package_is_waited_for(make_host, install, ran, logged):
    host = make_host(watch=True).start()
    greet = declare_greet(host)
    host.write("p.py", needing('dependencies = ["acme>=2", "pytest", "x; os_name == \'amiga\'"]'))
    status = plugin(host, "p")
    assert (status.state, status.problem.reason, ran) == ("waiting", "requirement", [])
    command = shlex.join([sys.executable, "-m", "pip", "install", "acme>=2"])
    assert status.problem.message.endswith(f"install with: {command}")
    install("acme", "1.0")
    wait_until(lambda: "acme 1.0 is installed" in plugin(host, "p").problem.message)
    install("acme", "2.0")
    wait_until(lambda: greet() == ["p"])
    assert ran == ["p"]
    assert len([message for message in logged if "p: waiting" in message]) == 2


def test_extras(host, install):
    install(
        "acme", metadata='Requires-Dist: turbo; extra == "fast"\nRequires-Dist: y; extra == "z"'
    )
    host.write("p.py", needing('dependencies = ["acme[fast]"]'))
    assert "needs acme[fast] (turbo is not installed)" in plugin(host, "p").problem.message
    install("turbo")
    host.sync()
    assert states(host) == {"p": "live"}


def test_an_upgrade_of_what_the_program_has_imported_needs_a_restart(host, install):
    install("acme_old")
    __import__("acme_old")
    host.write("p.py", needing('dependencies = ["acme-old>=2"]'))
    install("acme_old", "2.0")
    host.sync()
    assert plugin(host, "p").problem.reason == "restart-needed"
    del sys.modules["acme_old"]


@pytest.mark.long
def test_an_undeclared_import_is_retried_once_it_is_installed(make_host, install):
    host = make_host(watch=True).start()
    host.write("p.py", "import acme_undeclared")
    assert states(host) == {"p": "failed"}
    install("acme_undeclared")
    wait_until(lambda: states(host) == {"p": "live"})
    del sys.modules["acme_undeclared"]


def test_python_and_environment_variables(make_host, monkeypatch):
    host = make_host(watch=True).start()
    greet = declare_greet(host)
    host.write("p.py", needing('requires-python = ">=3.11"', name="old"))
    host.write("p.py", needing('requires-python = ">=9"', "[tool.hotplug]", 'env = ["ACME_KEY"]'))
    status = plugin(host, "p")
    assert (greet(), status.state) == (["old"], "stale")
    assert "Python >=9" in status.problem.message
    assert "ACME_KEY" in status.problem.message
    host.write("p.py", needing("[tool.hotplug]", 'env = ["ACME_KEY"]'))
    monkeypatch.setenv("ACME_KEY", "1")
    wait_until(lambda: greet() == ["p"])


def test_a_needed_plugin_loads_first_and_is_waited_for(make_host, ran):
    host = make_host()
    greet = declare_greet(host)
    host.write("a.py", after("a", "m"))
    host.write("m.py", after("m", "z"))
    host.write("z.py", needing(name="z"))
    host.start()
    assert (ran, greet()) == (["z", "m", "a"], ["a", "m", "z"])
    host.write("z.py", needing(name="Z"))
    host.write("z.py", "1 / 0")
    assert (ran[3:], greet()) == (["Z"], ["a", "m", "Z"])
    host.remove("z.py")
    assert (greet(), states(host)) == ([], {"a": "waiting", "m": "waiting"})
    assert "needs the plugin 'z', which is absent" in plugin(host, "m").problem.message
    host.write("z.py", needing(name="z"))
    assert (ran[4:], greet()) == (["z", "m", "a"], ["a", "m", "z"])


def test_a_plugin_that_needs_and_imports_another_goes_with_it(host, greet):
    host.write("db.py", needing(name="db"))
    host.write("a.py", after("a", "db") + "from . import db")
    host.remove("db.py")
    assert (greet(), states(host)) == ([], {"a": "waiting"})


def test_a_cycle_is_a_problem_of_its_plugins_alone(host, greet, ran):
    host.write("a.py", after("a", "b"))
    host.write("b.py", after("b", "a"))
    host.write("c.py", needing(name="c"))
    assert (greet(), ran) == (["c"], ["c"])
    assert "a needs b needs a" in plugin(host, "a").problem.message
    host.write("b.py", after("b"))
    assert greet() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        (needing("x = 1", "dependencies = ["), 3, "not valid TOML"),
        (needing('dependencies = "torch"'), 2, "must be a list of strings"),
        (needing("", 'dependencies = ["torch=2"]'), 3, "'torch=2' is not a valid requirement"),
        (needing("requires-python = 3.11"), 2, "must be a range"),
        (needing("[tool.hotplug]", 'need = ["a"]'), 3, "did you mean 'needs'?"),
        (needing('needs = ["a"]'), 2, "below a [tool.hotplug] line"),
        (needing('dependences = ["a"]'), 2, "did you mean 'dependencies'?"),
        (needing() + needing(), 8, "second block"),
    ],
    ids=range(8),
)
def test_a_malformed_block(host, ran, source, line, message):
    host.write("p.py", source)
    problem = plugin(host, "p").problem
    assert (problem.reason, problem.line, ran) == ("syntax", line, [])
    assert message in problem.message


@pytest.mark.parametrize("ending", ["x = 1", "\n# ///", "#///"])
def test_an_unclosed_block_is_ignored_with_a_warning(host, logged, ending):
    host.write("p.py", f'# /// script\n# dependencies = ["hotplug-absent"]\n{ending}')
    assert states(host) == {"p": "live"}
    [warning] = [message for message in logged if "not closed" in message]
    assert "p.py:1: " in warning


def test_a_closed_block_counts_after_an_unclosed_one(host):
    host.write("p.py", "# /// script\n\n" + needing('dependencies = ["hotplug-absent"]'))
    assert states(host) == {"p": "waiting"}


def test_a_block_with_a_bom_and_crlf(host):
    source = needing("[tool.hotplug]", 'env = ["ACME_KEY"]').replace("\n", "\r\n")
    (host.folder / "p.py").write_bytes(source.encode("utf-8-sig"))
    host.sync()
    assert states(host) == {"p": "waiting"}
