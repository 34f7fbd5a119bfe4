"""What the tests of configuration, secrets and data files share."""

import os
import shutil
import textwrap

from support.common import answering, plugin, write

IMPORTS = """
import datetime, decimal, enum, pathlib, typing
from dataclasses import dataclass, field
import hotplug
"""
LIMITS = """
@dataclass(frozen=True)
class Limits:
    max_amount: int = 500
"""
KEYED = """
@dataclass(frozen=True)
class Limits:
    api_key: hotplug.Secret
    max_amount: int = 500
"""


def configured(result="limits.max_amount", classes=LIMITS):
    """A plugin that has `limits = config(Limits)`, and whose `greet` returns `result`."""
    return answering(result, f"{IMPORTS}{textwrap.dedent(classes)}limits = hotplug.config(Limits)")


def reading(path="words.txt", function="read_text"):
    return answering("DATA", f"import hotplug\nDATA = hotplug.{function}({path!r})")


def declaring(*patterns, result="TEXT", opens="templates/a.html"):
    """A plugin that lists patterns under `data`, and opens one file by its path."""
    block = f"# /// script\n# [tool.hotplug]\n# data = {list(patterns)}\n# ///\n"
    opening = f"import pathlib\nTEXT = (pathlib.Path(__file__).parent / {opens!r}).read_text()"
    return block + answering(result, opening)


def problem(host, name="fraud"):
    return plugin(host, name).problem


def update_volume(folder, version, files):
    """Do what the kubelet does to a ConfigMap or Secret volume."""
    for path, text in files.items():
        write(folder / f"..{version}" / path, text)
    old = (folder / "..data").resolve() if (folder / "..data").exists() else None
    (folder / "..data_tmp").symlink_to(f"..{version}")
    os.rename(folder / "..data_tmp", folder / "..data")
    for top in {path.partition("/")[0] for path in files}:
        if not (folder / top).is_symlink():
            (folder / top).symlink_to(f"..data/{top}")
    if old:
        shutil.rmtree(old)
