"""A save that cannot apply in place changes nothing, and is reported once."""

import sys
import threading

import pytest

from support.common import hammering, needs, needs_gil

APP = """
import dataclasses, functools
import os
SIZE = 2
TABLE = [0] * SIZE
COUNT = 0
def version(): return "old"
@functools.cache
def cached(): return 1
class Base: pass
@dataclasses.dataclass
class Order(Base):
    count: int = 1
def bump():
    global COUNT
    COUNT += 1
def make(a, b):
    def closure(): return a
    return closure
print(end="")
"""
EDITS = {
    "a decorator": ("functools.cache", "functools.lru_cache(1)", 7, "a decorator of cached()"),
    "bases": ("Order(Base)", "Order", 10, "the bases or decorators of the class Order"),
    "a field": ("count: int = 1", "count: int = 2", 12, "the fields of the class Order"),
    "a class": ("class Base", "class New: pass\nclass Base", 9, "the class New is new"),
    "a constant that is read": ("SIZE = 2", "SIZE = 3", 3, "top-level code reads SIZE at line 4"),
    "a variable": ("COUNT = 0", "COUNT = 5", 5, "COUNT is a variable"),
    "a statement": ('end=""', 'end=" "', 19, "top-level code runs only once"),
    "a removal": ("import os\n", "", 2, "the import of os was removed"),
    "a closure's variables": ("return a", "return a + b", 17, "other outer variables (b)"),
    "a closure's signature": ("closure():", "closure(c=1):", 17, "it is already made"),
    "a new decorator": (
        "def bump",
        "@print\ndef new(): pass\ndef bump",
        13,
        "@print would run",
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_one_change_that_needs_a_restart_holds_back_the_whole_save(project, logged, name):
    old, new, line, why = EDITS[name]
    app = project.load("app", APP)
    app.bump()
    closure, before = app.make(1, 2), dict(vars(app))
    problem = project.refuses("app", old, new, '"old"', '"new"')
    assert (problem.file, problem.line) == (app.__file__, line)
    assert why in problem.message
    assert (app.version(), closure(), vars(app)) == ("old", 1, before)
    project.host.sync()
    assert len([each for each in logged if "not patched (restart-needed)" in each]) == 1
    project.patch("app", *(new, old) if new else ("SIZE = 2", f"{old}SIZE = 2"))
    assert app.version() == "new"


def test_a_syntax_error_changes_nothing_and_undoing_it_ends_the_problem(project):
    app = project.load("app", "def f(): return 1\ndef g(): return 1\n")
    problem = project.refuses("app", "g(): return 1", "g(: return 1", reason="syntax")
    assert (problem.line, app.g()) == (2, 1)
    (found,) = project.host.health().problems
    assert (found.kind, "app.py:2" in found.message) == ("stale", True)
    project.save("app", "g(:", "g():")
    project.host.sync()
    assert (project.host.status().patches, project.host.health().ok) == ([], True)


def test_a_default_that_raises_changes_nothing(project):
    app = project.load("app", "def f(): return 1\ndef g(n=1): return n\n")
    edits = ("return 1", "return 2\nNEW = 1", "n=1", "n=1 / 0")
    assert "ZeroDivisionError" in project.refuses("app", *edits, reason="exception").message
    assert (app.f(), app.g(), hasattr(app, "NEW")) == (1, 1, False)


def test_a_deleted_file_is_reported(project):
    app = project.load("app", "def f(): return 1\n")
    project.path("app").unlink()
    project.host.sync()
    assert ("the file is gone" in project.status("app").problem.message, app.f()) == (True, 1)


def test_a_constant_that_another_module_has_read_at_its_top_level_is_refused(project):
    project.load("rates", "VAT = 20\n")
    app = project.load("app", "from rates import VAT\ndef gross(n, vat=VAT): return n + vat\n")
    assert "app.py:2 reads VAT" in project.refuses("rates", "20", "21").message
    assert (app.VAT, app.gross(0)) == (20, 20)


def test_a_constant_that_a_module_outside_the_folder_has_copied_is_refused(project, tmp_path):
    rates = project.load("rates", "VAT = 20.5\n")
    outside = {"__name__": "outside", "__file__": str(tmp_path / "outside.py")}
    exec("from rates import VAT", outside)
    assert "the module outside has a copy of VAT" in project.refuses("rates", "20", "21").message
    assert rates.VAT == outside["VAT"] == 20.5


def test_a_new_setting_is_refused_once_a_framework_has_copied_the_others(project):
    settings = project.load("settings", "HOSTS = ['a']\nDEBUG = True\n")
    project.patch("settings", "True", "True\nZONE = 'UTC'")
    copy = {name: value for name, value in vars(settings).items() if name.isupper()}
    assert "has already copied" in project.refuses("settings", "True", "True\nAGE = 1").message
    assert list(copy) == ["HOSTS", "DEBUG", "ZONE"]


def test_the_signature_of_a_route_is_refused_however_it_was_registered(project):
    needs("fastapi")
    source = "from fastapi import *\napi = FastAPI()\n@api.get('/a')\ndef a(n: int = 1): return n\n"
    app = project.load("app", source + "def b(m: int = 1): return m\napi.add_api_route('/b', b)\n")
    for old, new in (("n: int = 1", "n: int = 2"), ("m: int = 1", "m: str = ''")):
        assert "the signature of" in project.refuses("app", old, new).message
        project.save("app", new, old)
    assert (app.a(), app.b()) == (1, 1)


def test_the_decorator_of_a_view_inside_a_factory_is_refused(project, logged):
    app = project.load(
        "app",
        """
        ROUTES = {}
        def create_app():
            ROUTES["debug"] = False
            @(lambda view, path="/one": ROUTES.setdefault(path, view))
            def view(): return 1
        """,
    )
    app.create_app()
    assert "view() has changed" in project.refuses("app", "/one", "/two").message
    project.patch("app", "/two", "/one", "False", "True")
    assert "the server's start-up has called create_app()" in logged[-1]


def test_an_eval_on_another_thread_is_not_taken_for_top_level_code(project):
    app = project.load("app", "RATE = 1\ndef f(): return RATE\n")
    inside = threading.Barrier(2, timeout=60)
    arguments = ("inside.wait(), inside.wait()", vars(app), {"inside": inside})
    threading.Thread(target=eval, args=arguments).start()
    inside.wait()
    try:
        project.patch("app", "RATE = 1", "RATE = 2", "return RATE", "return -RATE")
    finally:
        inside.wait()
    assert app.f() == -2


def test_no_thread_sees_half_of_a_save(project):
    needs_gil()
    functions = "".join(f"def f{n}(): return 0\n" for n in range(50))
    app = project.load("app", f"STEP = 0\n{functions}")
    interval = sys.getswitchinterval()

    def is_in_order():
        """Whichever is asked later is at least as new."""
        answers = [app.f0(), app.STEP, app.f49(), app.f0(), app.STEP]
        return answers == sorted(answers)

    sys.setswitchinterval(1e-5)
    try:
        with hammering(is_in_order, threads=2) as seen:
            for n in range(15):
                project.patch("app", f" {n}\n", f" {n + 1}\n")
    finally:
        sys.setswitchinterval(interval)
    assert (seen, app.f25()) == ({"True"}, 15)


def test_a_refusal_quotes_a_file_with_a_comment_that_is_not_utf_8(project):
    project.start()
    project.load("menu", "X = 1\n")
    project.path("menu").write_bytes(b"X = 1\nclass New: pass  # caf\xe9\n")
    project.host.sync()
    assert "class New: pass" in project.status("menu").problem.detail
