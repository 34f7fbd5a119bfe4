"""A folder of the program's own modules, which a host in this process patches."""

import importlib
import sys

from support.common import write


class Project:
    """Writes, imports and edits modules. A module is named without `.py`."""

    def __init__(self, folder, make_host):
        self.folder, self._make_host = folder, make_host
        self.host = None

    def start(self, **settings):
        self.host = self._make_host(patch=[self.folder], **settings)
        self.host.start()
        return self.host

    def path(self, name):
        return self.folder / f"{name.replace('.', '/')}.py"

    def write(self, name, source):
        return write(self.path(name), source)

    def load(self, name, source):
        self.write(name, source)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    def save(self, name, *replacements):
        """Replace each old text with the new one that follows it."""
        edit(self.path(name), *replacements)

    def patch(self, name, *replacements):
        self.save(name, *replacements)
        self.host.sync()
        assert self.status(name)[1:] == ("patched", None)

    def refuses(self, name, *replacements, reason="restart-needed"):
        self.save(name, *replacements)
        self.host.sync()
        status = self.status(name)
        assert status.state == "stale"
        assert status.problem.reason == reason, status.problem
        return status.problem

    def status(self, name):
        (found,) = (p for p in self.host.status().patches if p.file == str(self.path(name)))
        return found

    def forget(self):
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(self.folder)):
                del sys.modules[name]
                vars(module).clear()  # A later test would take its constants for copies.


def edit(path, *replacements):
    data = path.read_bytes()
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old.encode() in data
        data = data.replace(old.encode(), new.encode())
    path.write_bytes(data)
