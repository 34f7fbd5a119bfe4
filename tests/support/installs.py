"""A scratch environment into which real pip and uv install, offline, under a running program."""

import json
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from support.common import ROOT, wait_until, write

APP = """
    import json, sys, threading, time, hotplug
    @hotplug.hookpoint
    def greet(name): ...
    def show():
        last = None
        while True:
            if (now := greet("world")) != last:
                print(last := now)
            time.sleep(0.001)
    def main():
        threading.Thread(target=show, daemon=True).start()
        for line in sys.stdin:
            host = hotplug.start()
            print("reply", json.dumps(eval(line)), file=sys.stderr)
"""


class Scratch:
    """A virtual environment that also sees the packages of the one that runs the tests."""

    def __init__(self, folder, launch):
        self.folder, self.launch = folder, launch
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
        self.python = folder / "env" / "bin" / "python"
        [self.site] = (folder / "env" / "lib").glob("python*/site-packages")
        write(self.site / "outer.pth", f"{sysconfig.get_path('purelib')}\n{ROOT}\n")
        write(folder / "app.py", APP)
        (folder / "plugins").mkdir()

    def serve(self, *options):
        self.served = self.launch(
            "-m", "hotplug", "serve", "app:main", *options, command=[self.python]
        )
        wait_until(lambda: self.served.out, explain=self.served.explain)
        return self.served

    def ask(self, expression):
        def replies():
            return [line[6:] for line in self.served.err if line.startswith("reply ")]

        count = len(replies())
        print(expression, file=self.served.popen.stdin, flush=True)
        return json.loads(wait_until(lambda: replies()[count:], explain=self.served.explain)[0])

    def plugins(self):
        status = self.ask("host.sync() or host.status().as_json()")
        return {plugin["name"]: plugin for plugin in status["plugins"]}

    def tool(self, tool, verb, *arguments):
        if tool == "pip":
            flags = ["--no-index", "--no-build-isolation"] if verb == "install" else ["-y"]
            command = [self.python, "-m", "pip", "--isolated", verb, *flags]
        else:
            flags = ["--no-index", "--no-build-isolation"] if verb == "install" else []
            uv = [Path(sys.executable).with_name("uv"), "--offline", "--no-cache", "--no-config"]
            command = [*uv, "pip", verb, "--python", self.python, *flags]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def wheel(self, files, version=1, name="acme", points="shiny = acme"):
        info = f"{name}-{version}.dist-info"
        files = files | {
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": f"[hotplug]\n{points}\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        path = self.folder / f"{name}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as archive:
            for member, text in files.items():
                archive.writestr(member, text)
        return path

    def install(self, *arguments, **options):
        self.tool("uv", "install", self.wheel(*arguments, **options))
