"""Programs that start workers and run to their end, and plugins that note who ran what."""

NOTE = """
import os, hotplug
def note(text):
    with open("notes", "a") as file:
        file.write(f"{text} {os.getpid()}\\n")
"""
PRELUDE = """
import os, sys, threading, time, warnings, hotplug
from pathlib import Path
from hooks import greet
warnings.simplefilter("ignore", DeprecationWarning)

def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)

def in_child(work):
    if (pid := os.fork()) == 0:
        work()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
    return pid

def save(text):
    Path("plugins/hello.py").write_text(Path("plugins/hello.py").read_text().replace("one", text))
"""


def notes(folder):
    path = folder / "notes"
    lines = path.read_text().splitlines() if path.exists() else []
    return [(text, int(pid)) for text, pid in map(str.split, lines)]
