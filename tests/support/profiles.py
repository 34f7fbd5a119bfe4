"""What the tests of profiles share."""

import contextlib
import threading

from hotplug.instruments.profile.model import Frame, Profile

from support.common import DEADLINE

MARKUP = "</script><img src=x onerror=document.title='ran'>;\n\x1b[31m"

BURNER = """
from hotplug import hookimpl

@hookimpl
def greet(name):
    return sum(n * n for n in range(20_000))  # {mark}
"""


@contextlib.contextmanager
def running(function, name="worker"):
    """Call `function` over and over on a thread, which has begun when the block does."""
    begun, stop = threading.Event(), threading.Event()

    def loop():
        begun.set()
        while not stop.is_set():
            function()

    thread = threading.Thread(target=loop, name=name, daemon=True)
    thread.start()
    assert begun.wait(DEADLINE)
    try:
        yield thread
    finally:
        stop.set()
        thread.join(DEADLINE)


def spin(count=20_000):
    for _ in range(count):
        pass


def share(profile, function, of=None):
    """The share of a function among all stacks, or among those that have the function `of`."""
    stacks = [({frame.function for frame in frames}, s) for _, frames, s in profile.stacks()]

    def seconds(name):
        return sum(s for names, s in stacks if any(name in each for each in names))

    return seconds(function) / (seconds(of) if of else profile.seconds)


def paths(profile):
    return {tuple(frame.function for frame in frames) for _, frames, _ in profile.stacks()}


def known_profile():
    """Ten seconds: 5 in generation 2, 2 in generation 1, 2 in markup and 1 in `main` itself."""
    profile = Profile()
    main, span = Frame("main", "/srv/app.py", 3, 1), Frame("checkout", kind="span")
    old = Frame("price", "/srv/plugins/tax.py", 2, 1, "tax", 1)
    profile.add([main, span, old], 2.0, "MainThread")
    profile.add([main, span, old._replace(generation=2)], 5.0, "MainThread")
    profile.add([main._replace(line=2)], 1.0, "MainThread")
    profile.add([Frame(MARKUP, f"/srv/{MARKUP}.py", 1, 1, MARKUP, 1)], 2.0, MARKUP)
    profile.duration = 8.0
    profile.sources = {
        main.source: {1: "def main():", 2: "    prepare()", 3: "    price()"},
        old.source: {1: "def price():", 2: "    return old_way()"},
        ("/srv/plugins/tax.py", "tax", 2): {1: "def price():", 2: "    return new_way()"},
        (f"/srv/{MARKUP}.py", MARKUP, 1): {1: MARKUP},
    }
    return profile
