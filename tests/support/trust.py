"""What the tests of signed releases and encrypted plugins share."""

import hashlib
import importlib.util
import itertools
import shutil
import subprocess

import pytest

from support.common import answering, declare_greet, saying, write

needs_ssh_keygen = pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
needs_age = pytest.mark.skipif(
    not all(map(shutil.which, ["age", "age-keygen", "ssh-keygen"]))
    or not importlib.util.find_spec("pyrage"),
    reason="needs age, ssh-keygen and pyrage, which has no wheel for free-threaded Python",
)
EVIL = "import probe; probe.note('evil')\n"


class Site:
    """A plugins folder, two keys, and a signers file that allows the first."""

    def __init__(self, root, make_host):
        self.root, self.folder, self.signers = root, root / "plugins", root / "signers"
        self._make_host = make_host
        for key in ("first", "second"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key]
            subprocess.run(command, check=True)
        self.allow("first")

    def allow(self, *keys, options=""):
        lines = (f"{key} {options} {(self.root / f'{key}.pub').read_text()}" for key in keys)
        self.signers.write_text("".join(lines))

    def release(self, version, key="first", folder=None, **more):
        folder = folder or self.folder
        files = {
            "a.py": saying(f"a{version}"),
            "b/__init__.py": answering("_words.WORD", "import _words"),
            "_words.py": f"WORD = 'b{version}'",
            "data/deep/table.csv": f"{version}",
        }
        for path, source in (files | {f"{name}.py": text for name, text in more.items()}).items():
            write(folder / path, source)
        self.sign(key, folder=folder)

    def sign(self, key="first", namespace="hotplug", form="{}  {}\n", more="", folder=None):
        folder = folder or self.folder
        paths = [p for p in sorted(folder.rglob("*")) if p.is_file() and "SHA256" not in p.name]
        rows = [(hashlib.sha256(p.read_bytes()).hexdigest(), p.relative_to(folder)) for p in paths]
        text = "".join(form.format(*row) for row in rows) + more
        command = ["ssh-keygen", "-Y", "sign", "-f", self.root / key, "-n", namespace]
        signed = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        (folder / "SHA256SUMS").write_bytes(text.encode())
        (folder / "SHA256SUMS.sig").write_bytes(signed.stdout)

    def start(self, **options):
        host = self._make_host(allowed_signers=self.signers, **options)
        return host, declare_greet(host.start())


def xor(data, key):
    return bytes(a ^ b for a, b in zip(data, itertools.cycle(key)))


def new_identity(path, kind="age"):
    """Returns the options with which `age` encrypts for it."""
    command = ["age-keygen", "-o"] if kind == "age" else ["ssh-keygen", "-t", kind, "-N", "", "-f"]
    subprocess.run([*command, path], check=True, capture_output=True)
    return ["-i", path]


def encrypt(path, source, options):
    path.parent.mkdir(exist_ok=True)
    subprocess.run(["age", "-e", *options, "-o", path], input=source.encode(), check=True)
