"""`hotplug serve`: the four kinds of target, and the program's own exits and signals."""

import signal
import sys
from pathlib import Path

import pytest

from support.common import answering, run, saying, write

pytestmark = pytest.mark.process

DECLARE = """
import sys, time, threading, hotplug
@hotplug.hookpoint
def greet(name): ...
"""
REPORT = "print(greet('x'), sys.argv[1:], threading.current_thread() is threading.main_thread())"
CLEAN_UP = "import hotplug\nhotplug.on_unload(lambda: print('cleaned'))"


@pytest.fixture(autouse=True)
def hello(tmp_path):
    return write(tmp_path / "plugins" / "hello.py", saying("hi"))


def serve(tmp_path, source, *arguments, **options):
    write(tmp_path / "app.py", DECLARE + source)
    return run("serve", *arguments, cwd=tmp_path, **options)


def test_the_first_minute(tmp_path, launch, hello):
    loop = "def main():\n  while True:\n    print(greet('world')); time.sleep(0.02)"
    write(tmp_path / "app.py", DECLARE + loop)
    served = launch("serve", "app:main", command=[Path(sys.executable).with_name("hotplug")])
    served.prints("['hi']")
    assert served.out[0] == "['hi']"
    write(hello, answering("f'hello {name}'"))
    served.prints("['hello world']")
    write(hello, "def broken(:")
    served.logs("hotplug: hello: reload failed, generation 2 keeps serving\n  plugins/hello.py:1")
    write(hello.with_name("more.py"), saying("more"))
    served.prints("['hello world', 'more']")
    hello.unlink()
    served.prints("['more']")
    assert all(line.startswith("[") for line in served.out)


@pytest.mark.parametrize(
    ("target", "source"),
    [
        (["app:main"], f"def main(): {REPORT}; return 7"),
        (["app:main"], f"async def main(): {REPORT}; return 7"),
        (["app:App.run"], f"class App:\n  def run(): {REPORT}; return 7"),
        (["app.py"], f"if __name__ == '__main__': {REPORT}; sys.exit(7)"),
        (["-m", "app"], f"if __name__ == '__main__': {REPORT}; sys.exit(7)"),
        (["-m", "pack"], f"def main(): {REPORT}; sys.exit(7)"),
        (["my-tool"], f"def main(): {REPORT}; return 7"),
    ],
)
def test_targets(tmp_path, target, source):
    write(tmp_path / "pack" / "__init__.py", "from app import main")
    write(tmp_path / "pack" / "__main__.py", "from . import main; main()")
    write(tmp_path / "tool-1.dist-info" / "METADATA", "Name: tool\nVersion: 1")
    write(tmp_path / "tool-1.dist-info/entry_points.txt", "[console_scripts]\nmy-tool = app:main")
    done = serve(tmp_path, source, "--poll", *target, "--name", "n", "--", "-p", "--help", "x")
    assert (done.stdout, done.returncode) == ("['hi'] ['-p', '--help', 'x'] True\n", 7)
    assert done.stderr == "hotplug: live: hello\n"


def test_the_program_has_its_own_stdin_and_click_context(tmp_path):
    source = """
import click
@click.command()
@click.option("--n")
def main(n): print(n, input(), click.get_current_context().parent)
"""
    done = serve(tmp_path, source, "app:main", "--", "--n", "1", input="typed\n")
    assert (done.stdout, done.returncode) == ("1 typed None\n", 0)


@pytest.mark.parametrize("target", [["app.py"], ["-m", "app"]])
def test_a_plugin_that_imports_the_script_gets_the_running_one(tmp_path, hello, target):
    write(hello, answering("app.MARK", "import app"))
    write(hello.with_name("late.py"), answering("MARK", "from app import MARK"))
    source = """
print("ran")
MARK = object()
while len(greet("x")) < 2: time.sleep(0.01)
print(greet("x") == [MARK, MARK], __import__("pickle").dumps(greet) > b"")
"""
    done = serve(tmp_path, source, *target)
    assert done.stdout == "ran\nTrue True\n"
    assert "waiting for the program to define 'MARK'" in done.stderr


@pytest.mark.parametrize(
    "source", ["hotplug.start()\ndef main():", "def main():\n  hotplug.start()"]
)
def test_a_program_that_starts_the_host_itself_gets_the_same_one(tmp_path, source):
    done = serve(tmp_path, source + "\n  print(greet('x'), hotplug.start().name)", "app:main")
    assert (done.stdout, done.stderr) == ("['hi'] app:main\n", "hotplug: live: hello\n")


@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([], "give a target"),
        (["nope:main"], "no module 'nope'"),
        (["app:mian"], "did you mean 'main'?"),
        (["app.py:main"], "hotplug serve app:main"),
        (["app"], "did you mean app:main or app.py?"),
        (["app:"], "module:function"),
        (["nope.py"], "cannot read the script"),
        (["-m", "nope"], "no module 'nope'"),
        (["no-such-tool"], "no console script"),
        (["app:NUMBER"], "not a function"),
        (["app:needy"], "needs the arguments path"),
        (["app:asgi"], "hotplug serve -m uvicorn -- app:asgi"),
        (["app:wsgi"], "hotplug serve -m gunicorn -- app:wsgi"),
        (["app:main", "--app-dir", "nowhere"], "check --app-dir"),
        (["app:main", "--load-timeout", "-1"], "load_timeout must be"),
        (["app:main", "--group", "g", "--no-group"], "contradict"),
    ],
)
def test_bad_usage(tmp_path, target, message):
    source = """
NUMBER = 1
def main(): ...
def needy(path): ...
class Asgi:
    async def __call__(self, scope, receive, send): ...
asgi = Asgi()
def wsgi(environ, start_response): ...
"""
    done = serve(tmp_path, source, *target)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_missing_required_plugin_stops_the_start(tmp_path):
    done = serve(tmp_path, "def main(): print('ran')", "app:main", "--require", "guard")
    assert (done.returncode, done.stdout) == (1, "")
    assert "required plugin 'guard'" in done.stderr


@pytest.mark.parametrize("target", ["app:main", "app.py"])
def test_the_programs_traceback_has_none_of_our_frames(tmp_path, hello, target):
    write(hello, answering("1 / 0"))
    source = "@hotplug.hookpoint(errors='raise')\ndef greet(name): ...\ndef main(): greet(1)\n"
    source += "if __name__ == '__main__': main()"
    done = serve(tmp_path, source, target)
    files = [line.split('"')[1] for line in done.stderr.splitlines() if line.startswith("  File")]
    assert (done.returncode, {Path(file).name for file in files}) == (1, {"app.py", "hello.py"})
    assert "plugin hello, generation 1" in done.stderr
    assert "<hotplug call" in serve(tmp_path, source, target, "--verbose").stderr


def test_an_earlier_exception_keeps_the_frames_that_called_the_hook(tmp_path, hello):
    write(hello, answering("1 / 0"))
    source = """
@hotplug.hookpoint(errors='raise')
def greet(name): ...
def ask(): greet(1)
def main():
    try: ask()
    except ZeroDivisionError: raise KeyError
"""
    lines = serve(tmp_path, source, "app:main").stderr.splitlines()
    functions = [line.split()[-1] for line in lines if line.startswith("  File")]
    assert functions == ["main", "ask", "greet", "main"]


def test_the_log_stays_on_stderr_whatever_the_program_does(tmp_path):
    source = """
import logging.config
logging.config.dictConfig({"version": 1})
logging.basicConfig(stream=sys.stdout, level=0)
def main(): ...
"""
    done = serve(tmp_path, source, "app:main")
    assert (done.stdout, done.stderr) == ("", "hotplug: live: hello\n")


WAYS_TO_WAIT = {
    "sleeping": "def main(): print('ready'); time.sleep(60)",
    "calling": "def main():\n  print('ready')\n  while True: greet(1)",
    "in its loop": "import asyncio\nasync def main(): print('ready'); await asyncio.sleep(60)",
}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_clean_ups_run_and_the_process_still_ends_by_the_signal(
    tmp_path, launch, hello, way, number
):
    asynchronous = "\n@hotplug.on_unload\nasync def f(): await asyncio.sleep(0); print('awaited')"
    write(hello, answering("time.sleep(0.05)", f"import asyncio, time\n{CLEAN_UP}{asynchronous}"))
    write(tmp_path / "app.py", DECLARE + WAYS_TO_WAIT[way])
    served = launch("serve", "app:main")
    served.prints("ready")
    assert served.end(number) == -number
    assert served.out == ["ready", "awaited", "cleaned"]


@pytest.mark.parametrize("when", ["", "  "])
def test_the_programs_own_sigterm_handler_is_left_alone(tmp_path, launch, hello, when):
    write(hello, CLEAN_UP)
    handle = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))"
    lines = [handle, "def main():"] if not when else ["def main():", when + handle]
    write(
        tmp_path / "app.py",
        "\n".join([DECLARE, "import signal", *lines, "  print('ready'); time.sleep(60)"]),
    )
    served = launch("serve", "app:main")
    served.prints("ready")
    assert (served.end(), served.out) == (5, ["ready", "cleaned"])


@pytest.mark.parametrize(
    ("ending", "code"), [("", 0), ("1 / 0", 1), ("signal.raise_signal(15)", -15)]
)
def test_clean_ups_also_run_without_serve(tmp_path, hello, ending, code):
    write(hello, CLEAN_UP)
    script = f"import hotplug, signal\nhotplug.start()\n{ending}"
    done = run("-c", script, cwd=tmp_path, command=[sys.executable])
    assert (done.stdout, done.returncode) == ("cleaned\n", code)


def test_an_async_main_has_its_plugins_ready_on_its_own_loop(tmp_path, hello):
    above = """
        import asyncio, hotplug
        async def make(): return asyncio.get_running_loop()
        LOOPS = [hotplug.keep("loop", make)]
        @hotplug.while_live
        async def hold():
            LOOPS.append(asyncio.get_running_loop())
            yield
            print("left", asyncio.get_running_loop() is LOOPS[0])
    """
    write(hello, answering("LOOPS", above))
    source = (
        "import asyncio\nasync def main(): print(greet(1) == [[asyncio.get_running_loop()] * 2])"
    )
    assert serve(tmp_path, source, "app:main").stdout == "True\nleft True\n"


def test_the_served_process_imports_only_what_it_uses(tmp_path, hello):
    write(hello, saying("hi").replace("import *", "import hookimpl"))  # `*` uses every name
    heavy = ["asyncio", "rich", "importlib_metadata", "packaging", "hotplug.tuning"]
    done = serve(tmp_path, f"print([m for m in {heavy} if m in sys.modules])", "app.py")
    assert done.stdout == "[]\n"


def test_a_scripts_first_call_has_the_plugins_that_import_from_it(tmp_path, hello):
    write(hello, answering("RATE", "from app import RATE"))
    write(tmp_path / "app.py", f"RATE = 3\n{DECLARE}\nprint(greet(1))")
    assert run("serve", "app.py", cwd=tmp_path).stdout == "[3]\n"
