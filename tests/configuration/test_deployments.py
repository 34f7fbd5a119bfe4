"""Configuration and data in workers, in signed releases and in installed plugins."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from support.common import (
    ROOT,
    answering,
    declare_greet,
    hammering,
    plugin,
    run,
    states,
    wait_until,
    write,
)
from support.configuration import KEYED, configured, declaring, problem, reading, update_volume
from support.installs import Scratch
from support.operating import HOOKS, command, hosts, processes
from support.trust import Site, encrypt, needs_age, needs_ssh_keygen, new_identity

pytestmark = pytest.mark.process

POOL = """
import multiprocessing, sys
from hooks import greet

def work():
    return greet()

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(1) as pool:
        for count, line in enumerate(sys.stdin):
            if line == "old\\n":
                print(count, pool.apply(work))
            else:
                with context.Pool(1) as later:
                    print(count, later.apply(work))
"""
SIBLINGS = """
import os, sys, time
for line in sys.stdin:
    if os.fork() == 0:
        import hotplug
        from hooks import greet
        hotplug.start()
        print(greet())
        time.sleep(600)
"""
WORDS = "WORDS = hotplug.read_text('words.txt')"
FRAUD = configured("limits.max_amount, limits.api_key.reveal(), WORDS", KEYED) + WORDS
SIGNED = configured("limits.max_amount, WORDS") + WORDS


def settings(amount):
    return f"max_amount = {amount}\napi_key.file = '../secrets/key'"


def start_pool(launch, folder, method, *flags):
    """Return a function that asks the first worker, or a new one, what `greet` gives."""
    write(folder / "hooks.py", HOOKS)
    write(folder / "app.py", POOL)
    program = launch("serve", *flags, "app.py", "--", method)
    processes(2, program.explain)

    def ask(worker):
        count = len(program.out)
        print(worker, file=program.popen.stdin, flush=True)
        program.prints(f"{count} [", 60)
        return program.out[-1].partition(" ")[2]

    return ask


@pytest.mark.long
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_follow_volumes_bad_edits_and_rollbacks(launch, tmp_path, method):
    def release(version, amount):
        files = {"fraud.py": FRAUD, "fraud.toml": settings(amount), "words.txt": f"v{version}"}
        update_volume(tmp_path / "plugins", version, files)

    update_volume(tmp_path / "secrets", 1, {"key": "first-key"})
    release(1, 1)
    ask = start_pool(launch, tmp_path, method)
    assert ask("old") == "[(1, 'first-key', 'v1')]"
    release(2, 2)
    wait_until(lambda: ask("old") == "[(2, 'first-key', 'v2')]")
    update_volume(tmp_path / "secrets", 2, {"key": "second-key"})
    wait_until(lambda: ask("old") == "[(2, 'second-key', 'v2')]")
    assert command("reload").exit_code == 0
    assert len({host["plugins"][0]["sha256"] for host in hosts()}) == 1

    release(3, "'many'")
    assert command("reload").exit_code == 1
    assert ask("old") == ask("new") == "[(2, 'second-key', 'v2')]"
    processes(2)
    release(4, 4)
    assert command("reload").exit_code == command("rollback", "fraud").exit_code == 0
    assert ask("old") == ask("new") == "[(2, 'second-key', 'v2')]"
    processes(2)
    release(5, 5)
    wait_until(lambda: ask("old") == "[(5, 'second-key', 'v5')]")


def test_a_rollback_reaches_a_later_sibling_and_stores_no_secret(launch, tmp_path):
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "app.py", SIBLINGS)
    write(tmp_path / "secrets/key", "first-key")
    for name, text in {"fraud.py": FRAUD, "fraud.toml": settings(1), "words.txt": "v1"}.items():
        write(tmp_path / "plugins" / name, text)
    program = launch("app.py", command=[sys.executable])
    print(file=program.popen.stdin, flush=True)
    program.prints("[(1, 'first-key', 'v1')]")
    write(tmp_path / "plugins/fraud.toml", settings(2))
    write(tmp_path / "plugins/words.txt", "v2")
    assert command("reload").exit_code == 0
    first = json.loads(command("history", "fraud", "--json").stdout)["history"][-1]["sha256"]
    assert command("rollback", "fraud", "--to", first).exit_code == 0
    [orders] = Path(os.environ["HOTPLUG_RUNTIME_DIR"]).glob("*.orders")
    stored = orders.read_text()
    assert "secrets/key" in stored and "first-key" not in stored
    write(tmp_path / "secrets/key", "second-key")
    print(file=program.popen.stdin, flush=True)
    program.prints("[(1, 'second-key', 'v1')]")


def test_a_restart_serves_the_stored_files_with_the_newest_secret(make_host, tmp_path):
    write(tmp_path / "secrets/key", "first-key")
    for name, text in {"fraud.py": FRAUD, "fraud.toml": settings(1), "words.txt": "v1"}.items():
        write(tmp_path / "plugins" / name, text)
    make_host(state_dir=tmp_path / "state").start().stop()
    write(tmp_path / "plugins/fraud.toml", "api_key = 'pasted-key'")
    write(tmp_path / "plugins/words.txt", "v2")
    write(tmp_path / "secrets/key", "second-key")
    with make_host(state_dir=tmp_path / "state") as host:
        assert declare_greet(host)() == [(1, "second-key", "v1")]
    stored = b"".join(p.read_bytes() for p in (tmp_path / "state").rglob("*") if p.is_file())
    assert b"secrets/key" in stored and b"-key" not in stored


@pytest.fixture
def site(tmp_path, make_host):
    """A signed folder whose plugin reads its configuration and one data file."""
    if not shutil.which("ssh-keygen"):
        pytest.skip("needs ssh-keygen")
    site = Site(tmp_path, make_host)
    release(site, 1)
    return site


def release(site, version, folder=None):
    files = {
        "fraud.py": SIGNED,
        "fraud.toml": f"max_amount = {version}",
        "words.txt": f"v{version}",
    }
    for name, text in files.items():
        write((folder or site.folder) / name, text)
    assert command("sign", folder or site.folder, "--key", site.root / "first").exit_code == 0


@pytest.mark.parametrize("name", ["fraud.toml", "words.txt"])
def test_a_signed_folder_gives_only_verified_bytes(site, name):
    host, greet = site.start(watch=True)
    write(site.folder / name, "max_amount = 9")
    host.reload("fraud")
    assert (greet(), problem(host).reason) == ([(1, "v1")], "untrusted")
    release(site, 2)
    wait_until(lambda: greet() == [(2, "v2")])
    assert states(host) == {"fraud": "live"}
    host.rollback("fraud")
    assert greet() == [(1, "v1")]


def test_a_signed_file_that_is_deleted_does_not_bring_back_the_defaults(site):
    host, greet = site.start()
    (site.folder / "fraud.toml").unlink()
    host.reload("fraud")
    assert (greet(), problem(host).reason) == ([(1, "v1")], "untrusted")
    site.sign()
    host.sync()
    assert greet() == [(500, "v1")]


def test_a_first_read_in_a_function_gets_no_unverified_bytes(site, logged):
    write(site.folder / "fraud.py", answering("hotplug.read_text(name)", "import hotplug"))
    site.sign()
    _, greet = site.start()
    write(site.folder / "words.txt", "changed")
    assert greet("words.txt") == []
    wait_until(lambda: "words.txt has changed since SHA256SUMS was signed" in "".join(logged))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (configured(), "new.toml"),
        (reading("a"), "a"),
        (declaring("*.html", opens="a.html"), "a.html"),
    ],
    ids=["config", "read_text", "data"],
)
def test_an_unlisted_file_is_refused_until_it_is_signed(site, source, name):
    write(site.folder / "new.py", source)
    site.sign()
    write(site.folder / name, "max_amount = 9")
    host, greet = site.start()
    assert (greet(), problem(host, "new").reason) == ([(1, "v1")], "untrusted")
    assert f"{name} is not listed in SHA256SUMS" in problem(host, "new").message
    site.sign()
    host.sync()
    assert states(host) == {"fraud": "live", "new": "live"}


def test_a_secret_changes_without_a_new_signature(site):
    write(site.folder / "fraud.py", FRAUD)
    write(site.folder / "fraud.toml", settings(1))
    site.sign()
    write(site.root / "secrets/key", "first-key")
    _, greet = site.start(watch=True)
    write(site.root / "secrets/key", "second-key")
    wait_until(lambda: greet() == [(1, "second-key", "v1")])


def test_signed_releases_in_a_config_map(site, tmp_path):
    shutil.rmtree(site.folder)

    def publish(version):
        release(site, version, staged := tmp_path / f"staged{version}")
        update_volume(site.folder, version, {p.name: p.read_text() for p in staged.iterdir()})

    publish(1)
    host, greet = site.start(watch=True)
    for version in (2, 3):
        publish(version)
        wait_until(lambda: greet() == [(version, f"v{version}")])  # noqa: B023
    assert (plugin(host, "fraud").generation, states(host)) == (3, {"fraud": "live"})


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_starts_in_the_middle_of_a_signed_copy(site, launch, method):
    ask = start_pool(launch, site.root, method, "--allowed-signers", "signers")
    release(site, 2, site.root / "new")
    shutil.copy(site.root / "new/fraud.toml", site.folder)
    assert ask("new") == "[(1, 'v1')]"
    shutil.copytree(site.root / "new", site.folder, dirs_exist_ok=True)
    wait_until(lambda: ask("old") == "[(2, 'v2')]")


@needs_ssh_keygen
def test_a_release_of_the_first_version_loads_beside_unlisted_files(make_host, tmp_path):
    shutil.copytree(ROOT / "tests/compatibility/samples/signed", tmp_path, dirs_exist_ok=True)
    for name in ("hello.toml", "shop.toml", "shop/extra.csv"):
        write(tmp_path / "plugins" / name, "not even TOML")
    host = make_host(allowed_signers=tmp_path / "allowed_signers").start()
    assert states(host) == {"hello": "live", "shop": "live"}


@pytest.mark.long
def test_an_installed_plugin(tmp_path, launch):
    def files(words):
        return {"acme/__init__.py": SIGNED, "acme/words.txt": words}

    env = Scratch(tmp_path, launch)
    env.install(files("v1"))
    served = env.serve()
    served.prints("[(500, 'v1')]")
    write(tmp_path / "plugins/shiny.toml", "max_amount = 1")
    served.prints("[(1, 'v1')]")
    write(tmp_path / "plugins/shiny.toml", "max_amount = 'many'")
    served.logs("plugins/shiny.toml:1: max_amount: expected a whole number")
    assert env.plugins()["shiny"]["config"] == {"max_amount": 1}
    write(tmp_path / "plugins/shiny.toml", "max_amount = 2")
    served.prints("[(2, 'v1')]")
    env.install(files("v2"), version=2)
    served.prints("[(2, 'v2')]")
    assert command("rollback", "shiny").exit_code == 0
    served.prints("[(2, 'v1')]")
    env.tool("uv", "uninstall", "acme")
    served.prints("[]")
    assert "FileNotFoundError" not in served.stderr


@pytest.mark.slow
def test_an_installed_plugin_declares_data_and_stays_in_its_package(tmp_path, launch):
    env = Scratch(tmp_path, launch)
    env.install({"acme/__init__.py": declaring("templates"), "acme/templates/a.html": "one"})
    env.install({"other/__init__.py": reading("../outer.pth")}, name="other", points="out = other")
    served = env.serve()
    served.prints("['one']")
    (env.site / "acme/templates/a.html").unlink()
    write(env.site / "acme/templates/a.html", "two")
    served.prints("['two']")
    assert hosts("shiny")[0]["plugins"][0]["warnings"] == []
    write(env.site / "acme/table.csv", "new")
    assert "acme/table.csv changed, which reloads nothing" in command("status", "shiny").stdout
    assert "leaves its package" in env.plugins()["out"]["problem"]["message"]


@pytest.mark.slow
def test_an_editable_install_follows_its_data(tmp_path, launch):
    project = """
        build-system = { requires = [], build-backend = "hatchling.build" }
        project = { name = "acme", version = "1", entry-points.hotplug.shiny = "acme.rule" }
    """
    write(tmp_path / "work/pyproject.toml", project)
    for name, text in {"__init__.py": "", "rule.py": SIGNED, "words.txt": "v1"}.items():
        write(tmp_path / "work/acme" / name, text)
    env = Scratch(tmp_path, launch)
    env.tool("uv", "install", "-e", tmp_path / "work")
    served = env.serve()
    write(tmp_path / "work/acme/words.txt", "v2")
    write(tmp_path / "plugins/shiny.toml", "max_amount = 2")
    served.prints("[(2, 'v2')]")


@needs_age
def test_an_encrypted_plugin_has_plain_files_beside_it(make_host, tmp_path):
    encrypt(tmp_path / "plugins/fraud.py.age", SIGNED, new_identity(tmp_path / "identity"))
    write(tmp_path / "plugins/words.txt", "v1")
    host = make_host(identity=tmp_path / "identity").start()
    greet = declare_greet(host)
    host.write("fraud.toml", "max_amount = 1")
    assert greet() == [(1, "v1")]
    host.rollback("fraud")
    assert greet() == [(500, "v1")]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_checkout_changes_code_configuration_and_data_in_one_commit(make_host):
    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        assert run(*who, *words, command=["git"], cwd=host.folder).returncode == 0

    host = make_host(watch=True)
    git("init")
    for version in (1, 2):
        host.write("fraud.py", configured(f"{version}, limits.max_amount, WORDS") + WORDS)
        host.write("fraud.toml", f"max_amount = {version}")
        host.write("words.txt", f"v{version}")
        git("add", ".")
        git("commit", "-m", "A release")
        git("tag", f"v{version}")
    greet = declare_greet(host.start())
    with hammering(greet) as seen:
        for version in (1, 2, 1, 2):
            git("checkout", f"v{version}")
            wait_until(lambda: greet() == [(version, version, f"v{version}")])  # noqa: B023
    assert seen <= {"[(1, 1, 'v1')]", "[(2, 2, 'v2')]"}


def test_check_finds_a_bad_file_before_a_deployment(tmp_path):
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "plugins/fraud.py", configured())
    write(tmp_path / "plugins/fraud.toml", "max_amount = 'many'")
    done = run("check", "hooks", cwd=tmp_path)
    assert done.returncode == 1
    assert "plugins/fraud.toml:1: max_amount: expected a whole number" in done.stdout + done.stderr
