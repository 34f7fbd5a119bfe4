"""The plugins of the soak. Each answer says enough for its caller to tell whether it is right.

A stamp only ever grows, and that of a bad save is negative.
"""

import zipfile
from pathlib import Path

_ANSWER = """
import hotplug, program
from {origin} import _shared

BALLAST = bytes(50_000) + b"{stamp}"
KEPT = hotplug.keep("kept", object)
is_open = program.opened()


@hotplug.on_unload
def close():
    global is_open
    program.closed(is_open)
    is_open = None


@hotplug.hookimpl
def answer():
    from {origin} import _shared as late

    return "{name}", {stamp}, _shared.STAMP, late.STAMP, is_open, id(KEPT)


@hotplug.hookimpl
async def fetch(pause):
    await pause()
    return answer()


@hotplug.while_live
def hold():
    with program.alone("{name} hold"):
        yield


@hotplug.background
{job}
"""
_THREAD_JOB = 'def job(stop):\n    with program.alone("{name} job"):\n        stop.wait()'
_TASK_JOB = (
    'async def job():\n    with program.alone("{name} job"):\n        await program.forever()'
)
_SIMPLE = """
import hotplug


@hotplug.hookimpl
def answer():
    return "{name}", {stamp}
"""
_WRAPPER = """
import hotplug


@hotplug.around("program:work")
def stamped(call, *args):
    return [*call(*args), {stamp}]
"""
BREAKAGES = ("def (", "1 / 0", "raise SystemExit(3)", "import no_such_module")
MISMATCH = "@hotplug.hookimpl(specname='answer')\ndef other(unknown): ..."
STEADY = {"a": "a.py", "b": "b.py", "c": "c/part.py"}
"""The plugins that are always there and share the helper, and the file that has each one's code."""


def source(name: str, stamp: int) -> str:
    if name == "_shared":
        return f"STAMP = {stamp}\n"
    if name in STEADY:
        job = (_TASK_JOB if name == "b" else _THREAD_JOB).format(name=name)
        return _ANSWER.format(name=name, stamp=stamp, job=job, origin=".." if name == "c" else ".")
    return (_WRAPPER if name == "wrapper" else _SIMPLE).format(name=name, stamp=stamp)


def wheel(folder: Path, stamp: int) -> Path:
    """A package whose answer shows whether its two modules are of one version."""
    info = f"soaked-{stamp}.dist-info"
    files = {
        "soaked/__init__.py": "import hotplug\n@hotplug.hookimpl\ndef answer():\n"
        f"    from soaked import late\n    return 'package', {stamp}, late.STAMP\n",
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
