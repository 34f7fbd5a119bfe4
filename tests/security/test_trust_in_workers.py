"""A new worker serves the release, and has the keys, that its parent has."""

import os
import sys

import pytest

from support.common import run, saying, write
from support.trust import Site, encrypt, needs_age, needs_ssh_keygen, new_identity, xor

pytestmark = pytest.mark.process

APP = """
import multiprocessing, os, pathlib
import hotplug

@hotplug.hookpoint
def greet(name="world"): ...

def xor(data, key):
    return bytes(byte ^ key[0] for byte in data)

def work():
    first, host = greet(), hotplug.start()
    host.sync()
    print(first, greet(), {{each.state for each in host.status().plugins}}, flush=True)

def worker(method="spawn"):
    process = multiprocessing.get_context(method).Process(target=work)
    process.start()
    process.join()

if __name__ == "__main__":
    host = hotplug.start(watch=False)
    {}
"""


def output(folder, steps, **options):
    write(folder / "app.py", APP.format("\n    ".join(steps)))
    result = run("app.py", command=[sys.executable], cwd=folder, **options)
    assert "Traceback" not in result.stderr
    return result.stdout.splitlines()


@needs_ssh_keygen
@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_a_worker_that_starts_in_the_middle_of_a_copy(tmp_path, make_host, method):
    site = Site(tmp_path, make_host)
    site.release(1)
    site.release(2, folder=tmp_path / "new")
    work = f"worker({method!r})"
    steps = ["os.system('cp new/a.py plugins')", work, "host.sync()", work]
    steps += ["os.system('cp -r new/* plugins')", "host.sync()", work]
    assert output(tmp_path, steps, env={"HOTPLUG_ALLOWED_SIGNERS": "signers"}) == [
        *["['a1', 'b1'] ['a1', 'b1'] {'stale'}"] * 2,
        "['a2', 'b2'] ['a2', 'b2'] {'live'}",
    ]


def test_a_spawned_worker_has_the_keys_in_use(tmp_path):
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/a.py.xor").write_bytes(xor(saying("opened").encode(), b"2"))
    steps = ["host.register_decryptor('.xor', xor, b'1')", "host.update_key('xor', b'2')"]
    assert output(tmp_path, [*steps, "worker()"]) == ["['opened'] ['opened'] {'live'}"]


@needs_age
def test_a_spawned_worker_has_an_identity_that_no_file_holds(tmp_path):
    encrypt(tmp_path / "plugins/a.py.age", saying(1), new_identity(tmp_path / "first"))
    encrypt(tmp_path / "next.age", saying(2), new_identity(tmp_path / "second"))
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write((tmp_path / "first").read_bytes())
        steps = ["worker()", "os.replace('next.age', 'plugins/a.py.age')"]
        steps += ["host.update_key('age', 'second')", "worker()"]
        options = {"env": {"HOTPLUG_IDENTITY": f"/dev/fd/{reader}"}, "pass_fds": [reader]}
        assert output(tmp_path, steps, **options) == ["[1] [1] {'live'}", "[2] [2] {'live'}"]
