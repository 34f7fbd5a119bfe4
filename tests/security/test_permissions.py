"""World-writable source is refused, and ordinary set-ups are not."""

import os
import shutil
import subprocess
import sys

import pytest

from support.common import answering, declare_greet, plugin, run, saying, states, wait_until, write

LAYOUT = {
    "plugins/lone.py": saying("lone"),
    "plugins/_words.py": "WORD = 'helped'",
    "plugins/helped.py": answering("_words.WORD", "import _words"),
    "plugins/pack/__init__.py": answering("deep.WORD", "from .sub import deep"),
    "plugins/pack/sub/deep.py": "WORD = 'pack'",
    "elsewhere/target.py": saying("linked"),
}
EVERYONE = ["helped", "linked", "lone", "pack"]


@pytest.fixture
def layout(tmp_path):
    for path, source in LAYOUT.items():
        write(tmp_path / path, source)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/middle.py").symlink_to("../elsewhere/target.py")
    (tmp_path / "plugins/linked.py").symlink_to("../links/middle.py")
    return tmp_path


def open_up(path):
    path.chmod(path.stat().st_mode | 0o002)


@pytest.mark.process
@pytest.mark.parametrize(
    ("path", "refused"),
    [
        ("plugins", EVERYONE),
        ("plugins/lone.py", ["lone"]),
        ("plugins/_words.py", ["helped"]),
        ("plugins/pack", ["pack"]),
        ("plugins/pack/sub", ["pack"]),
        ("plugins/pack/sub/deep.py", ["pack"]),
        ("elsewhere/target.py", ["linked"]),
        ("elsewhere", ["linked"]),
        ("links", ["linked"]),
    ],
)
def test_refused_until_the_mode_is_mended(layout, make_host, logged, path, refused):
    open_up(layout / path)
    host = make_host(watch=True).start()
    greet = declare_greet(host)
    assert greet() == [name for name in EVERYONE if name not in refused]
    for name in refused:
        status = plugin(host, name)
        assert (status.state, status.problem.reason) == ("failed", "untrusted")
        assert f"chmod o-w {layout / path}`" in status.problem.message
        assert "--allow-world-writable" in status.problem.message
    assert sum("world-writable" in message for message in logged) == 1
    subprocess.run(["chmod", "o-w", layout / path], check=True)
    wait_until(lambda: greet() == EVERYONE)
    assert host.status().problems == []
    assert host.status().watcher == "events"


@pytest.mark.parametrize("path", ["plugins", "plugins/hello.py"])
def test_an_edit_after_opening_up_leaves_the_old_generation(tmp_path, make_host, path):
    host = make_host(watch=True).start()
    greet = declare_greet(host)
    host.write("hello.py", saying("old"))
    open_up(tmp_path / path)
    host.write("hello.py", saying("new"))
    assert (greet(), states(host)) == (["old"], {"hello": "stale"})
    assert not host.reload("hello")


def test_the_setting_allows_it(layout, make_host):
    for path in layout.rglob("*"):
        open_up(path)
    assert declare_greet(make_host(allow_world_writable=True).start())() == EVERYONE


def test_ordinary_set_ups_load(layout, make_host):
    for path in layout.rglob("*"):
        path.chmod(0o2775 if path.is_dir() else 0o664)
        if os.geteuid() == 0:
            os.chown(path, 1234, 1234)
    for data in ("plugins/uploads", "plugins/lone", "plugins/pack/cache", "plugins/_scratch"):
        write(layout / data / "notes.txt", "").chmod(0o666)
        (layout / data).chmod(0o777)
    (layout / "links").chmod(0o1777)
    host = make_host().start()
    assert declare_greet(host)() == EVERYONE
    assert set(states(host).values()) == {"live"}


def config_map(root):
    write(root / "..2031_01_01/hello.py", saying("mapped"))
    (root / "..data").symlink_to("..2031_01_01")
    (root / "hello.py").symlink_to("..data/hello.py")
    root.chmod(0o1777)


def test_a_data_link_does_not_get_round_a_writable_folder(tmp_path, make_host):
    config_map(tmp_path / "plugins")
    assert plugin(make_host().start(), "hello").problem.reason == "untrusted"


@pytest.mark.process
def test_a_config_map_on_a_read_only_mount_loads(tmp_path):
    def in_private_mounts(*command):
        script = 'mount --bind plugins plugins && mount -o remount,bind,ro plugins && exec "$@"'
        return run(*command, cwd=tmp_path, command=["unshare", "-rm", "sh", "-c", script, "sh"])

    config_map(tmp_path / "plugins")
    (tmp_path / "plugins/hello.py").chmod(0o666)
    if not shutil.which("unshare") or in_private_mounts("true").returncode:
        pytest.skip("needs a mount namespace, which this system does not give")
    code = "import hotplug; print(hotplug.start().status().plugin('hello').state)"
    assert in_private_mounts(sys.executable, "-c", code).stdout == "live\n"
