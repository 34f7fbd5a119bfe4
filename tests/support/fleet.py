"""Machines for the tests of `--on`. Each is a folder, with a runtime folder of its own.

They are reached through a real ssh and sshd, which talk over a pipe. No network is involved.
"""

import getpass
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.common import saying, wait_until, write
from support.operating import HOOKS, command

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
SSH = shutil.which("ssh")
APP = f"""{HOOKS}
def main():
    import os, time
    if os.environ.get("FORKS") and os.fork() == 0:
        time.sleep(600)
    last = None
    while True:
        try:
            now = greet()
        except Exception:
            now = last
        if now != last:
            print(last := now)
        time.sleep(0.01)
"""


def script(path, text):
    write(path, f"#!/bin/sh\n{text}\n").chmod(0o755)
    return path


def as_json(*arguments):
    result = command(*arguments, "--json")
    return json.loads(result.stdout)


class Machine:
    """One machine, with a `hotplug` on its PATH and, once it serves, a program."""

    def __init__(self, folder, launch):
        self.name, self.folder, self._launch = folder.name, folder, launch
        self.runtime = Path(os.environ["HOTPLUG_RUNTIME_DIR"], self.name)
        self.real = f"exec {sys.executable} -m hotplug"
        self.has_hotplug(f'{self.real} "$@"')

    def has_hotplug(self, text):
        return script(self.folder / "bin/hotplug", text)

    def save(self, source, name="hello"):
        write(self.folder / f"plugins/{name}.py", source)

    def serve(self, *flags, **env):
        write(self.folder / "app.py", APP)
        if not (self.folder / "plugins").exists():
            self.save(saying("one"))
        env["HOTPLUG_RUNTIME_DIR"] = str(self.runtime)
        self.program = self._launch("serve", "app:main", *flags, cwd=self.folder, env=env)

    def says(self, *answers):
        self.program.prints(repr(list(answers)))

    def has_said(self, text):
        return text in self.program.stdout


class Machines:
    """Makes machines, and puts an `ssh` on PATH that knows them and nothing else."""

    def __init__(self, folder, launch, monkeypatch):
        self.folder, self._launch, self.all = folder, launch, []
        for key in ("host", "user"):
            arguments = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
            subprocess.run(arguments, check=True)
        write(folder / "known_hosts", f"machine {(folder / 'host.pub').read_text()}")
        write(
            folder / "ssh_config",
            f"""
            ProxyCommand {SSHD} -i -E {folder}/sshd.log -f {folder}/%h/sshd_config
            User {getpass.getuser()}
            IdentityFile {folder}/user
            IdentitiesOnly yes
            HostKeyAlias machine
            UserKnownHostsFile {folder}/known_hosts
            KexAlgorithms curve25519-sha256
            """,
        )
        script(folder / "bin/ssh", f'exec {SSH} -F {folder}/ssh_config "$@"')
        monkeypatch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")

    def add(self, name):
        machine = Machine(self.folder / name, self._launch)
        path = f"{machine.folder}/bin:/usr/bin:/bin"
        write(
            machine.folder / "sshd_config",
            f"""
            HostKey {self.folder}/host
            AuthorizedKeysFile {self.folder}/user.pub
            StrictModes no
            UsePAM yes
            PermitUserRC no
            SetEnv HOTPLUG_RUNTIME_DIR={machine.runtime} PATH={path} HOME={machine.folder}
            """,
        )
        self.all.append(machine)
        return machine

    def serving(self, count, *flags, **env):
        machines = [self.add(f"web{len(self.all) + 1}") for _ in range(count)]
        for machine in machines:
            machine.serve(*flags, **env)
        for machine in machines:
            machine.says("one")
            wait_until(lambda m=machine: len([*m.runtime.glob("*.json")]) > bool(env.get("FORKS")))
        return machines

    @property
    def on(self):
        return f"--on=ssh:{','.join(machine.name for machine in self.all)}"

    def save(self, source, name="hello"):
        for machine in self.all:
            machine.save(source, name)

    def say(self, *answers):
        for machine in self.all:
            machine.says(*answers)


@pytest.fixture
def fleet(tmp_path, launch, monkeypatch):
    if not (SSH and SSHD):
        pytest.skip("needs ssh and sshd")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # Its service makes this, and is not running.
    return Machines(tmp_path, launch, monkeypatch)
