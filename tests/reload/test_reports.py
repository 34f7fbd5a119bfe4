"""What a program's stderr shows, however it sets up logging and wherever an exception escapes."""

import sys

import pytest

from support.common import HOTPLUG, run, write

pytestmark = pytest.mark.process

WAYS = {"serve": [*HOTPLUG, "serve", "app:main"], "plain": [sys.executable, "app.py"]}
RAISING = """
import hotplug, pathlib, threading

@hotplug.hookpoint(errors="raise")
def ask(then): ...

def save(text):
    pathlib.Path("plugins/p.py").write_text("# moved\\n" * 4 + text)
    hotplug.start("plugins").sync()

def call():
    ask(lambda: save({text!r}))

class Dying:
    def __del__(self):
        call()

def main():
    hotplug.start("plugins")
    {statement}

if __name__ == "__main__":
    main()
"""
IN_THREAD = "(thread := threading.Thread(target=call, name='mine')).start(); thread.join()"
CHAINED = "try: call()\n    except ValueError as error: raise ExceptionGroup('all', [error])"


@pytest.mark.parametrize(
    ("way", "statement", "text", "heading"),
    [
        ("serve", "call()", "NEVER_RAN = (", "Traceback"),
        ("plain", "call()", "NEVER_RAN = 1", "Traceback"),
        ("plain", IN_THREAD, "NEVER_RAN = (", "Exception in thread mine:"),
        ("plain", CHAINED, "NEVER_RAN = 1", "ExceptionGroup: all"),
        ("plain", "Dying()", "NEVER_RAN = 1", "Exception ignored"),
    ],
)
def test_an_uncaught_exception_shows_the_line_that_ran(tmp_path, way, statement, text, heading):
    write(tmp_path / "app.py", RAISING.format(statement=statement, text=text))
    source = (
        "import hotplug\n@hotplug.hookimpl\ndef ask(then):\n    then()\n    raise ValueError(42)"
    )
    write(tmp_path / "plugins/p.py", source)
    said = run(command=WAYS[way], cwd=tmp_path).stderr
    shown = {part.splitlines()[1].strip(" |") for part in said.split('p.py", line 5')[1:]}
    assert (shown, heading in said) == ({"raise ValueError(42)"}, True), said


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("loggers", [{}, {"hotplug": {"level": "INFO"}}])
def test_a_bad_save_is_reported_after_the_program_configures_logging(tmp_path, way, loggers):
    program = f"""
        import hotplug, logging.config, pathlib

        def main():
            host = hotplug.start("plugins")
            logging.config.dictConfig({{"version": 1, "loggers": {loggers}}})
            pathlib.Path("plugins/p.py").write_text("1 / 0")
            host.sync()

        if __name__ == "__main__":
            main()
    """
    write(tmp_path / "app.py", program)
    write(tmp_path / "plugins/p.py", "X = 1")
    assert run(command=WAYS[way], cwd=tmp_path).stderr.count("ZeroDivisionError") == 1


@pytest.mark.process
def test_an_ignored_exception_is_printed_whatever_object_it_came_from(tmp_path):
    program = """
        import hotplug, weakref
        hotplug.start("plugins")
        class Proxy:
            def __getattr__(self, name): raise RuntimeError("outside a request")
            def __call__(self, reference): raise ValueError(42)
        reference = weakref.ref(set(), Proxy())
    """
    write(tmp_path / "app.py", program)
    write(tmp_path / "plugins/p.py", "X = 1")
    said = run(command=WAYS["plain"], cwd=tmp_path).stderr
    assert "ValueError: 42" in said and "outside a request" not in said, said


def test_an_error_late_in_the_exit_is_reported_as_python_would(tmp_path):
    program = """
        import hotplug, os, sys

        class Dying:
            def __del__(self):
                raise ValueError(42)

        hotplug.start()
        sys.kept = list(sys.modules.values())  # Python then clears each module, the newest first.
        os.dying = Dying()
    """
    write(tmp_path / "app.py", program)
    said = run("app.py", command=[sys.executable], cwd=tmp_path).stderr
    assert "ValueError: 42" in said and "TypeError" not in said, said
