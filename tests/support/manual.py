"""Reads the code blocks of the README and the docs."""

import os
import re
import sys

from support.common import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
PATH = {"PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}


def blocks(page):
    return BLOCK.findall(page.read_text())


def file_name(code):
    """A block that begins by naming a file is the whole of that file."""
    named = re.match(r"# (\S+\.py)\n", code)
    return named and named[1]


def files(page):
    return {file_name(code): code for _, code in blocks(page) if file_name(code)}


def block_with(page, text):
    return next(code for _, code in blocks(ROOT / "docs" / page) if text in code)
