"""Files that the first release wrote are still read whole. `samples/README.md` describes them."""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import hotplug

pytestmark = pytest.mark.process

needs_ssh = pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")

TUNE = """
import app, hotplug
with hotplug.start(tuning_cache="own.json", group=None) as host:
    host.tune(app.double, [(1,), (2,)])
"""
CALL = """
import app, hotplug
with hotplug.start(tuning_cache="won.json", group=None):
    print(app.double(3), app.double(4), app.steps)
"""
# A server without a host. A byte on stdin starts a worker, and the next one ends it.
SUPERVISOR = """
import json, os
while os.read(0, 1):
    if not os.fork():
        import hotplug

        @hotplug.hookpoint
        def greet(name): ...

        with hotplug.start(watch=False, group=None):
            print(json.dumps(greet("you")), flush=True)
            while os.read(0, 1) == b"?":
                print("asked", json.dumps(greet("you")), flush=True)
        os._exit(0)
    os.wait()
    print("ended", flush=True)
"""
GREETER = "import hotplug\n{}\n@hotplug.hookimpl\ndef greet(name):\n    return {}\n"


def test_the_tuning_cache_is_listed_and_exported_whole(samples, run_json, tmp_path):
    shutil.copyfile(samples / "tuning-cache.json", tmp_path / "won.json")
    released = json.loads((samples / "tuning-cache.json").read_text())["winners"]
    shown = run_json("cache", "show", "--tuning-cache", "won.json")["winners"]
    dumped = run_json("cache", "dump", "-", "--tuning-cache", "won.json")["winners"]
    assert len(released) == 2
    for winners in (shown, dumped):
        assert len(winners) == 2
        assert all(any(old.items() <= new.items() for new in winners) for old in released)


def test_the_winners_in_the_tuning_cache_are_used(samples, copy_sample, run, tmp_path):
    copy_sample("program")
    run(TUNE, command=["-c"])
    cache = json.loads((samples / "tuning-cache.json").read_text())
    own = json.loads((tmp_path / "own.json").read_text())["winners"][0]
    for winner in cache["winners"]:
        winner["machine"] = own["machine"]
        if sys.version_info[:2] != (3, 11):  # The digest is of a syntax tree, which Python changes.
            winner["reference"] = own["reference"]
    (tmp_path / "won.json").write_text(json.dumps(cache))
    assert run(CALL, command=["-c"]).strip() == "6 8 [7, 7]"


def write_plugins(folder, version):
    (folder / "shop").mkdir(parents=True, exist_ok=True)
    for name, source in {
        "hello.py": GREETER.format("", f"'héllo {version}'"),
        "off.py": GREETER.format("", "'off'"),
        "shop/__init__.py": GREETER.format("from .words import WORD", "WORD"),
        "shop/words.py": f"WORD = 'shop {version}'\n",
    }.items():
        (folder / name).write_text(source, encoding="utf-8")


def tell(supervisor, byte, expected):
    supervisor.popen.stdin.write(byte)
    supervisor.popen.stdin.flush()
    supervisor.has_printed(expected)


def orders_file():
    [path] = Path(os.environ["HOTPLUG_RUNTIME_DIR"]).glob("*.orders")
    return path


@pytest.fixture
def supervisor(launch, tmp_path):
    """A server whose first worker runs the first version of the plugins."""
    write_plugins(tmp_path / "plugins", 1)
    process = launch("-c", SUPERVISOR, command=[sys.executable])
    tell(process, "+", "shop 1")
    return process


def test_a_new_worker_obeys_the_released_orders(supervisor, samples, run, run_json, tmp_path):
    tell(supervisor, "-", "ended")
    write_plugins(tmp_path / "plugins", 2)
    text = (samples / "workers.orders").read_text()
    orders_file().write_text(text.replace("/srv/app", str(tmp_path.resolve())))
    tell(supervisor, "+?", "asked")
    assert json.loads(supervisor.stdout.rpartition("asked")[2]) == ["héllo 1", "shop 1"]
    [status] = run_json("status")["hosts"]
    assert {each["name"]: (each["state"], each["rolled_back"]) for each in status["plugins"]} == {
        "hello": ("live", True),
        "off": ("disabled", False),
        "shop": ("live", True),
    }

    # With the disk changed, the second version is known only from the file's good sources.
    shutil.rmtree(tmp_path / "plugins")
    run("rollback", "hello")
    run("rollback", "shop")
    tell(supervisor, "?", f"asked {json.dumps(['héllo 2', 'shop 2'])}")


def test_the_orders_are_written_as_they_were(supervisor, samples, run, key_paths, tmp_path):
    """A released worker refuses a file with a key that it does not know, so none may be added."""
    write_plugins(tmp_path / "plugins", 2)
    for order in ("reload", "rollback hello", "rollback shop", "disable off"):
        run(*order.split())
    written = json.loads(orders_file().read_text().replace(str(tmp_path.resolve()), "/srv/app"))
    released = json.loads((samples / "workers.orders").read_text())
    assert key_paths(written) == key_paths(released)
    for key in ("version", "standing", "disabled", "stale"):
        assert written[key] == released[key]


def test_clean_knows_the_files_of_the_release(served, copy_sample, run, tmp_path):
    copy_sample("profiled")
    listed = json.loads((tmp_path / "out/.hotplug-files.json").read_text())["files"]
    assert listed.keys() == {"profile.collapsed", "profile.trace.json"}
    (tmp_path / "out/notes.txt").write_text("mine")
    run("profile", "-d", "0.1", "-o", "out", "-f", "pstats", "--clean")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        ".hotplug-files.json",
        "notes.txt",
        "profile.pstats",
    }


def test_a_released_trace_is_merged_whole(copy_sample, run_json, tmp_path):
    def slices(name):
        events = json.loads((tmp_path / name).read_text())["traceEvents"]
        return [(e["ph"], e.get("name"), e.get("dur"), e.get("args")) for e in events if "dur" in e]

    copy_sample("profiled")
    assert len(run_json("merge", "out", "-o", "all.json")["merged"]) == 1
    assert slices("all.json") == slices("out/profile.trace.json") != []


@needs_ssh
def test_a_signed_release_is_accepted(copy_sample, make_host, tmp_path):
    copy_sample("signed")
    with make_host(allowed_signers=tmp_path / "allowed_signers") as host:
        plugins = host.status().plugins
        assert {each.name: each.state for each in plugins} == {"hello": "live", "shop": "live"}
        digest = hashlib.sha256((tmp_path / "plugins/hello.py").read_bytes()).hexdigest()
        assert f"{digest}  hello.py" in (tmp_path / "plugins/SHA256SUMS").read_text()


@needs_ssh
@pytest.mark.parametrize("name", ["hello.py", "shop/__init__.py", "shop/prices.txt", "SHA256SUMS"])
def test_every_file_of_a_signed_release_is_checked(name, copy_sample, make_host, tmp_path):
    copy_sample("signed")
    with (tmp_path / "plugins" / name).open("a") as file:
        file.write("# changed\n")
    with pytest.raises(hotplug.HotplugError, match="SHA256SUMS"):
        make_host(allowed_signers=tmp_path / "allowed_signers").start()
