"""Sources of plugins, for the tests of hook points and of lifetimes."""

import textwrap

from support.common import answering


def impl(definition, options=""):
    return f"from hotplug import *\n@hookimpl({options})\n{definition}\n"


def version(number, body):
    """A plugin whose `greet` returns `RESULT`, with `N` set and the probe's `note` at hand."""
    header = f"import asyncio, threading, probe\nfrom probe import note\nN = RESULT = {number}\n"
    return answering("RESULT", header) + textwrap.dedent(body)
