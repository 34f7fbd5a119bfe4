"""What the tests of the state folder share."""

import contextlib
import json
from pathlib import Path

from support.common import declare_greet, plugin, saying, write
from support.operating import command

BROKEN = "x = ("


class Program:
    """A host that is stopped and started again, on one plugins folder and one state folder."""

    def __init__(self, make_host, root):
        self.folder, self.state = root / "plugins", root / "state"
        self.make_host = make_host
        self.host = self.greet = None

    def start(self, files=None, *, declares_late=False, **settings):
        """End any run, write these files while the program is down, and begin a new run."""
        self.stop()
        for name, source in (files or {}).items():
            write(self.folder / name, source)
        self.host = self.make_host(**{"state_dir": self.state} | settings)
        if declares_late:
            self.host.start()
        self.greet = declare_greet(self.host)
        return self.host.start()

    def stop(self):
        if self.host:
            self.host.stop()

    def save(self, *texts):
        """Save `a` with each of these answers in turn, and return the sources' digests."""
        digests = []
        for text in texts:
            self.host.write("a.py", saying(text))
            digests.append(plugin(self.host, "a").sha256)
        return digests

    def condition(self, name="a"):
        status = plugin(self.host, name)
        return status.state, status.problem and status.problem.reason

    @property
    def entries_file(self):
        [path] = self.state.glob("*/entries")
        return path

    def stored(self):
        """Return each plugin's entry."""
        lines = (line.split("\t") for line in self.entries_file.read_text().splitlines()[1:])
        return {json.loads(name): json.loads(entry) for name, entry in lines}

    def has_stored(self, name):
        return list(self.state.glob("*/entries")) and name in self.stored()

    def replace_entry(self, name, data):
        start = f'"{name}"\t'.encode()
        lines = self.entries_file.read_bytes().splitlines()
        lines = [start + data if line.startswith(start) else line for line in lines]
        self.entries_file.write_bytes(b"\n".join([*lines, b""]))

    def stored_bytes(self):
        """Return the entries and the blobs, but not the draft that a writer may be busy with."""
        found = []
        for path in filter(Path.is_file, self.state.glob("*/**/*")):
            with contextlib.suppress(FileNotFoundError):  # A running host may be storing.
                found.append(path.read_bytes())
        return b"\n".join(found)


def history(name="a", *more):
    return json.loads(command("history", name, "--json", *more).stdout)["history"]


def mentions(logged, text):
    return [message for message in logged if text in message]
