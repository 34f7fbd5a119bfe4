"""No command shows, and no file gets, a key or a line of an encrypted plugin.

Each plugin has a plain twin. That the twin's text does show proves that the check can see a leak.
"""

import os
from pathlib import Path

import pytest

from support.common import wait_until, write
from support.operating import command, hosts
from support.trust import xor

KEY = "correct-horse"
APP = """
import asyncio, os
import hotplug

@hotplug.hookpoint
def greet(name): ...

def xor(data, key):
    return bytes(byte ^ key[n % len(key)] for n, byte in enumerate(data))

async def main():
    hotplug.start().register_decryptor("xor", xor, os.environ["KEY"].encode())
    print("ready")
    while True:
        greet("world")
        await asyncio.sleep(0.005)
"""
PLUGIN = """
import asyncio, warnings
import hotplug

kept = hotplug.keep("kept", list)  # MARK
warnings.warn("old")  # MARK
odd = kept is 1  # MARK

@hotplug.hookpoint(firstresult=True, workload=lambda n, label: n)  # MARK
def add_NAME(n, label="MARK"):  # MARK
    "MARK"
    return sum(range(n))  # MARK

@hotplug.hookimpl(specname="add_NAME")  # MARK
@hotplug.variants(step=[1, 2])  # MARK
def quick(n, *, step):  # MARK
    return n * (n - 1) // 2 // (step - 1)  # MARK

@hotplug.hookimpl  # MARK
def greet(name):  # MARK
    kept.append(bytearray(10_000))  # MARK
    add_NAME(100_000)  # MARK
    return len(kept) / (len(kept) % 2)  # MARK

@hotplug.background  # MARK
def job(stop):  # MARK
    stop.wait()  # MARK

@hotplug.background  # MARK
async def task():  # MARK
    await asyncio.sleep(600)  # MARK

@hotplug.background  # MARK
def crash(stop):  # MARK
    raise KeyError  # MARK

hotplug.on_unload(lambda: 1 / 0)  # MARK
"""
FORMATS = [f"--format={each}" for each in ("html", "speedscope", "chrome", "collapsed", "pstats")]


def save(folder, source):
    write(folder / "plain.py", source.replace("MARK", "PUBLIC").replace("NAME", "plain"))
    secret = source.replace("MARK", "CLASSIFIED").replace("NAME", "sealed")
    (folder / "sealed.py.xor").write_bytes(xor(secret.encode(), KEY.encode()))


def files_under(*folders):
    paths = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return {path.name: path.read_text("latin-1") for path in paths}


@pytest.mark.long
def test_no_command_and_no_file_has_plain_text_or_the_key(tmp_path, launch, monkeypatch):
    write(tmp_path / "app.py", APP)
    save(tmp_path / "plugins", PLUGIN)
    env = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(tmp_path))
    env |= {"KEY": KEY, "PYTHONDONTWRITEBYTECODE": ""}
    program = launch("serve", "--verbose", "--tuning-cache", "cache.json", "app:main", env=env)
    program.has_printed("ready")
    monkeypatch.chdir(tmp_path)
    shown = {}

    def show(line, *more):
        result = command(*line.split(), *more)
        shown[line] = result.stdout + result.stderr
        return shown[line]

    for line in ("trace greet -n 2 --lines", "stacks", "memory -d 0.5", "top -d 1 --mode wall"):
        for form in (line, f"{line} --json"):
            wait_until(lambda form=form: "PUBLIC" in show(form), 60, lambda: shown)
    for name in ("plain", "sealed"):
        assert f"[{name}, generation" in show(f"trace {name}:greet -n 1 --lines --args")
        wait_until(lambda n=name: n in show(f"tune add_{n} -d 0.3 --detailed --all -o tuned_{n}"))
        show(f"new for_{name} --hook add_{name}")
    show("profile -d 0.5 --mode wall -o out", *FORMATS)

    save(tmp_path / "plugins", PLUGIN + "kept[10**9]  # MARK")
    for line in ("reload", "status", "status sealed", "status --json", "events --json"):
        show(line)
    assert {each["state"] for each in hosts()[0]["plugins"]} == {"live", "stale"}
    program.end()

    shown |= files_under(tmp_path, os.environ["HOTPLUG_RUNTIME_DIR"]) | {"log": program.stderr}
    assert "add_sealed" in shown["cache.json"]
    for place in ("log", "status", "events --json", "profile.html", "for_plain.py"):
        assert "PUBLIC" in shown[place], place
        assert "sealed" in shown[place.replace("plain", "sealed")], place
    assert [place for place, text in shown.items() if "CLASSIFIED" in text or KEY in text] == []
