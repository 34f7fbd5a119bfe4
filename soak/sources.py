"""The files of the soak. Each answer says enough for `checker` to tell whether it is right."""

import zipfile
from pathlib import Path

_STEADY = """
import checker, hotplug
from {origin} import _shared

BALLAST = bytes(50_000) + b"{stamp}"
KEPT = hotplug.keep("kept", object)
PARTS = ("{name}", {stamp}), ("_shared", _shared.STAMP){more}
is_open = checker.opened()


@hotplug.on_unload
def close():
    global is_open
    checker.closed(is_open)
    is_open = None


def parts():
    from {origin} import _shared as late

    return *PARTS, ("_shared", late.STAMP)


@hotplug.hookimpl
def answer():
    return "{name}", parts(), is_open, id(KEPT)


@hotplug.hookimpl
async def fetch(pause):
    await pause()
    return answer()


@hotplug.while_live
def hold():
    checker.went_live(PARTS)
    with checker.alone("{name} hold"):
        yield


@hotplug.background
{job}
"""
_DATA = '("data", int(hotplug.read_text("data.txt")))'
_THREAD_JOB = 'def job(stop):\n    with checker.alone("{name} job"):\n        stop.wait()'
_TASK_JOB = (
    'async def job():\n    with checker.alone("{name} job"):\n        await checker.forever()'
)
_SIMPLE = """
import checker, hotplug
{top}
PARTS = {parts},


@hotplug.hookimpl
def answer():
    return "{name}", PARTS
"""
_HOLD = "\n\n@hotplug.while_live\ndef hold():\n    checker.went_live(PARTS)\n    yield\n"
_CONFIG = """import dataclasses


@dataclasses.dataclass
class Config:
    stamp: int
    key: hotplug.Secret


config = hotplug.config(Config)
secret = int(config.key.reveal().partition("-")[2])"""
_WRAPPER = """
import hotplug


@hotplug.around("program:work")
def stamped(call, *args):
    return [*call(*args), {stamp}]
"""
_ODD = """
def refuse(*args): raise KeyboardInterrupt
class Odd(Exception):
    __str__ = __repr__ = __eq__ = __hash__ = __bool__ = refuse
    __notes__ = __cause__ = property(refuse)
"""
"""An exception that resists being reported."""

SECRET = "hush-"
"""Each secret begins with this, and no output may have it."""
FILES = {
    "a": "plugins/a.py",
    "b": "plugins/b.py",
    "c": "plugins/c/part.py",
    "_shared": "plugins/_shared.py",
    "wrapper": "plugins/wrapper.py",
    "configured": "plugins/configured.py",
    "config": "plugins/configured.toml",
    "data": "plugins/data.txt",
    "secret": "secrets/key",
    "patched": "own/patched.py",
}
"""The files that are always there, by the names under which answers give their stamps."""
STEADY = ("a", "b", "c")
"""These plugins have a helper, a kept value, a job and clean-ups."""
WRONG = (
    "def parts(): return {}['country']",
    f"{_ODD}def parts(): raise Odd",
    "import time\ndef parts(): time.sleep(0.02); raise TimeoutError",
)
"""A steady plugin that ends with one of these loads, and then raises on every call."""
HUNG = "import time\nwhile True:\n    time.sleep(0.1)\n"
BLOCKING_DEL = """
import time
class Client:
    def __del__(self, sleep=time.sleep): sleep(3)
client = Client()
"""
FOLLOWER = """
import hotplug
from . import _shared

ANSWER = "{name}", (("_shared", _shared.STAMP),)


@hotplug.hookimpl
def follow():
    return ANSWER
"""
_BROKEN_CODE = (
    *("def (", "1 / 0", "raise SystemExit(3)", "import no_such_module", f"{_ODD}raise Odd"),
    "import time; time.sleep(1); 1 / 0",
)
_MISMATCH = "@hotplug.hookimpl(specname='answer')\ndef other(unknown): ..."
BREAKAGES = {
    **dict.fromkeys(("c", "_shared", "wrapper", "configured"), _BROKEN_CODE),
    **dict.fromkeys(("a", "b"), (*_BROKEN_CODE, _MISMATCH)),
    "config": ("[", "unknown = 1", "stamp = 'twice'"),
    "data": ("no number",),
    "patched": ("def (", "class New: ...", "import no_such_module"),
}
"""For each file, the endings that make a bad save of it."""


def source(name: str, stamp: int) -> str:
    own = f'("{name}", {stamp})'
    if name in STEADY:
        return _STEADY.format(
            name=name,
            stamp=stamp,
            job=(_TASK_JOB if name == "b" else _THREAD_JOB).format(name=name),
            origin=".." if name == "c" else ".",
            more=f", {_DATA}" if name == "a" else "",
        )
    if name == "configured":
        parts = f'{own}, ("config", config.stamp), ("secret", secret), {_DATA}'
        return _SIMPLE.format(name=name, top=_CONFIG, parts=parts) + _HOLD
    return {
        "_shared": f"STAMP = {stamp}\n",
        "wrapper": _WRAPPER.format(stamp=stamp),
        "config": f'stamp = {stamp}\nkey = {{ file = "../secrets/key" }}\n',
        "data": f"{stamp}\n",
        "secret": f"{SECRET}{stamp}\n",
        "patched": f"def stamp():\n    return {stamp}\n",
    }.get(name) or _SIMPLE.format(name=name, top="", parts=own)


def wheel(folder: Path, stamp: int) -> Path:
    """A package whose answer shows whether its two modules are of one version."""
    info = f"soaked-{stamp}.dist-info"
    files = {
        "soaked/__init__.py": "import hotplug\n@hotplug.hookimpl\ndef answer():\n"
        "    from soaked import late\n"
        f"    return 'package', (('package', {stamp}), ('package', late.STAMP))\n",
        "soaked/late.py": f"STAMP = {stamp}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: soaked\nVersion: {stamp}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[hotplug]\npackage = soaked\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    path = folder / f"soaked-{stamp}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
    return path
