"""Each kind of function and each kind of save that applies in place."""

import asyncio
import dataclasses
import inspect
import traceback

import pytest

KINDS = """
import abc, contextlib, dataclasses, enum, functools, typing

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

def anonymous(function):
    return lambda: function()

ROUTES = []
def route(function):
    ROUTES.append(function)

def plain(): return "old"
@logged
def decorated(): return "old"
@anonymous
def unwrappable(): return "old"
@route
def registered(): return "old"
@functools.cache
def cached(): return "old"
@functools.lru_cache(maxsize=4)
def calls_a_changed_one(): return plain()
@functools.singledispatch
def dispatched(value): return None
@dispatched.register
def _(value: int): return "old"
@contextlib.contextmanager
def managed(): yield "old"
async def coroutine(): return "old"
def generator(): yield "old"
async def async_generator(): yield "old"
def factory(prefix):
    def closure(): return prefix + "old"
    return closure
def lambdas(prefix): return lambda: prefix + "old"

class Base(abc.ABC):
    def inherited(self): return "old"
    def empty(self): return ""

class Thing(Base):
    def method(self): return "old"
    def empty(self): return super().empty() + "old"
    def __private(self): return "old"
    def __str__(self): return self.__private()
    @property
    def value(self): return "old"
    @value.setter
    def value(self, _): self.was_set = "old"
    @functools.cached_property
    def lazy(self): return "old"
    @classmethod
    def of_class(cls): return "old"
    @staticmethod
    def static(): return "old"
    class Inner:
        def method(self): return "old"

@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    size: int = 1
    def method(self): return "old"

class Pair(typing.NamedTuple):
    def method(self): return "old"

class Colour(enum.Enum):
    RED = 1
    def method(self): return "old"
"""


def callers_of(app):
    """Take references to each kind of function, as a running program has."""
    thing = app.Thing()

    def enter(manager=app.managed):
        with manager() as value:
            return value

    async def first(items=app.async_generator):
        return await anext(items())

    def assign():
        thing.value = None
        return thing.was_set

    return {
        **{name: getattr(app, name) for name in ("plain", "decorated", "unwrappable", "cached")},
        "calls a changed one": app.calls_a_changed_one,
        "registered": app.ROUTES[0],
        "dispatched": lambda: app.dispatched(1),
        "context manager": enter,
        "coroutine": lambda function=app.coroutine: asyncio.run(function()),
        "generator": lambda function=app.generator: next(function()),
        "async generator": lambda: asyncio.run(first()),
        "closure": app.factory(""),
        "lambda": app.lambdas(""),
        **{name: getattr(thing, name) for name in ("method", "inherited", "of_class", "static")},
        "super": thing.empty,
        "private": lambda: str(thing),
        "getter": lambda: thing.value,
        "setter": assign,
        "cached property": lambda: app.Thing().lazy,
        "inner class": app.Thing.Inner().method,
        "dataclass": app.Record().method,
        "named tuple": app.Pair().method,
        "enum": app.Colour.RED.method,
    }


def test_references_taken_earlier_run_the_new_code_of_every_kind_of_function(project):
    callers = callers_of(project.load("app", KINDS))
    for old, new in (("old", "new"), ("new", "newer"), ("newer", "old")):
        assert {name: call() for name, call in callers.items()} == dict.fromkeys(callers, old)
        project.patch("app", f'"{old}"', f'"{new}"', "import abc", "\nimport abc")
    assert {call() for call in callers.values()} == {"old"}


def test_a_patched_function_has_the_very_code_of_a_fresh_import(project):
    app = project.load("app", "def total(n):\n    return sum(range(n))\n")
    project.patch("app", "range(n)", "range(n + 1)")
    fresh = {}
    exec(compile(project.path("app").read_text(), app.__file__, "exec", dont_inherit=True), fresh)
    assert app.total.__code__ == fresh["total"].__code__


def test_no_top_level_code_runs_again(project, probe):
    app = project.load("app", "import probe\nprobe.note('ran')\nSEEN = []\ndef f(): return 1\n")
    app.SEEN.append("kept")
    project.patch("app", "return 1", "return 2")
    assert (app.f(), probe.seen, app.SEEN) == (2, ["ran"], ["kept"])


def test_line_numbers_are_true_in_functions_that_have_only_moved(project):
    app = project.load("app", "def first():\n    pass\ndef fails():\n    raise KeyError\n")
    project.patch("app", "    pass\n", "    # one\n    # two\n    pass\n")
    with pytest.raises(KeyError) as raised:
        app.fails()
    place = traceback.extract_tb(raised.tb)[-1]
    assert (place.lineno, place.line) == (6, "raise KeyError")
    assert inspect.getsource(app.fails) == "def fails():\n    raise KeyError\n"


def test_inspect_finds_a_class_that_has_moved(project):
    app = project.load("app", "def f():\n    pass\nclass A:\n    size = 1\n")
    project.patch("app", "    pass\n", "    # one\n    pass\n")
    assert inspect.getsourcelines(app.A) == (["class A:\n", "    size = 1\n"], 4)


def test_defaults_change_and_an_unchanged_one_keeps_its_object(project):
    app = project.load(
        "app", "def f(a=1, seen=[], *, b=2):\n    seen.append(0)\n    return a, b, len(seen)\n"
    )
    assert app.f() == (1, 2, 1)
    project.patch("app", "a=1", "a=10", "b=2", "b=20, c=0")
    assert app.f(c=1) == (10, 20, 2)
    assert str(inspect.signature(app.f)) == "(a=10, seen=[0, 0], *, b=20, c=0)"


def test_a_save_adds_functions_methods_imports_and_constants(project):
    app = project.load(
        "app", "class Base:\n    def size(self): return 1\nclass Cart(Base):\n    pass\n"
    )
    cart = app.Cart()
    methods = """\
    def size(self): return super().size() + twice(LIMIT)
    @property
    def root(self): return math.isqrt(self.size())
    @classmethod
    def make(cls): return cls()
"""
    above = "import math\nLIMIT = 4\ndef twice(n, by=2): return n * by\nclass Base:"
    project.patch("app", "    pass\n", methods, "class Base:", above)
    assert (cart.size(), cart.root, type(cart.make())) == (9, 3, app.Cart)
    project.patch("app", "n * by", "n * by * 3", "size() + twice", "size() + 0 + twice")
    assert (cart.size(), cart.root) == (25, 5)


def test_a_method_begins_and_ceases_to_use_super(project):
    source = "class A:\n    def f(self): return 1\nclass B(A):\n    def f(self): return 5\n"
    app = project.load("app", source + "    def g(self): return super().f()\n")
    thing = app.B()
    project.patch("app", "return super().f()", "return 7", "return 5", "return super().f() + 1")
    assert (thing.f(), thing.g()) == (2, 7)
    project.patch("app", "return super().f() + 1", "return 5", "return 7", "return super().f()")
    assert (thing.f(), thing.g()) == (5, 1)


def test_a_dataclass_keeps_its_instances_and_takes_a_new_post_init(project):
    app = project.load(
        "app",
        """
        import dataclasses
        @dataclasses.dataclass
        class Order:
            count: int
            def __post_init__(self): self.count += 1
        """,
    )
    order = app.Order(1)
    project.patch("app", "+= 1", "+= 10\n    def twice(self): return self.count * 2")
    assert (order.twice(), dataclasses.replace(order).count) == (4, 12)


def test_a_function_becomes_a_generator(project):
    app = project.load("app", "def items(): return [1]\n")
    project.patch("app", "return [1]", "yield 2")
    assert list(app.items()) == [2]


def test_a_closure_keeps_its_values_and_the_log_says_so(project, logged):
    app = project.load(
        "app", "def make():\n    step = 1\n    def add(n): return n + step\n    return add\n"
    )
    add = app.make()
    project.patch("app", "step = 1", "step = 5")
    assert "the closures that make() has already made keep the values" in logged[-1]
    project.patch("app", "n + step", "n - step")
    assert (add(10), app.make()(10)) == (9, 5)


def test_a_function_that_remembers_its_results_gets_a_warning(project, logged):
    app = project.load(
        "app",
        """
        KNOWN = {}
        def square(n):
            if n not in KNOWN:
                KNOWN[n] = n * 2
            return KNOWN[n]
        """,
    )
    app.square(3)
    project.patch("app", "n * 2", "n * n")
    assert (app.square(3), app.square(4)) == (6, 16)
    assert "square() keeps its result in KNOWN" in logged[-1]


MEMOS = {
    "KNOWN": "def keep(n):\n if n not in KNOWN: KNOWN[n] = rate() * n\n return KNOWN[n]",
    "KNOWN;": "def keep(n):\n if (v := KNOWN.get(n)) is None: v = KNOWN[n] = rate()\n return v",
    "KNOWN; ": "def keep(n):\n try: return KNOWN[n]\n except KeyError: KNOWN[n] = rate()",
    "self.keep": "class A:\n @functools.cached_property\n def keep(self): return rate()",
    "the cache of @memoize": "def memoize(f): return f\n@memoize\ndef keep(): return rate()",
}


@pytest.mark.parametrize("change", [("* 2", "* 3"), ("RATE = 1", "RATE = 5")])
@pytest.mark.parametrize("place", MEMOS)
def test_a_caller_that_remembers_results_gets_a_warning(project, logged, place, change):
    project.load("rates", "RATE = 1\ndef base(): return RATE * 2\ndef rate(): return base()\n")
    project.load("app", f"import functools\nfrom rates import rate\nKNOWN = {{}}\n{MEMOS[place]}\n")
    project.patch("rates", *change)
    assert f"keep() keeps its result in {place}" in logged[-1]


def test_a_cache_round_a_call_through_a_variable_gets_a_warning(project, logged):
    project.load("carts", "class Cart:\n    def total(self): return 1\n")
    project.load("app", "import functools\n@functools.cache\ndef due(cart): return cart.total()\n")
    project.patch("carts", "return 1", "return 2")
    assert "due() uses .total and keeps its result in its cache" in logged[-1]


def test_a_caller_that_only_counts_or_has_its_cache_emptied_gets_no_warning(project, logged):
    project.load(
        "app",
        """
        import functools
        SEEN = {}
        def rate(): return 1
        @functools.cache
        def cached(): return rate()
        def never_cache(view): return view
        @never_cache
        def count(key):
            SEEN[key] = SEEN.get(key, 0) + 1
            return rate()
        """,
    )
    project.patch("app", "return 1", "return 2")
    assert logged[-1].endswith("patched (rate)")


def test_top_level_code_that_has_read_globals_gets_a_warning(project, logged):
    project.load("app", "def do_a(): ...\nJOBS = [n for n in list(globals()) if 'do_' in n]\n")
    project.patch("app", "JOBS", "def do_b(): ...\nJOBS")
    assert "app.py:3 reads globals()" in logged[-1]


def test_a_constant_changes_also_where_it_was_imported(project):
    project.load("rates", "VAT = 20\nNAMES = {'a': [1]}\ndef vat(): return VAT\n")
    project.load("middle", "from rates import VAT as TAX\n")
    app = project.load(
        "app",
        """
        import functools, rates
        from middle import TAX
        from rates import *
        @functools.cache
        def read(): return TAX, VAT, rates.VAT, vat(), NAMES
        """,
    )
    assert app.read() == (20, 20, 20, 20, {"a": [1]})
    project.patch("rates", "20", "21", "[1]", "[2]")
    assert app.read() == (21, 21, 21, 21, {"a": [2]})


def test_a_docstring_changes(project):
    app = project.load(
        "app", '"""old"""\nclass A:\n    """old"""\n    def f(self):\n        """old"""\n'
    )
    project.patch("app", "old", "new")
    assert {app.__doc__, app.A.__doc__, app.A.f.__doc__} == {"new"}


def test_a_save_that_needs_a_later_save_of_another_file_applies_with_it(project):
    project.load("util", "def one(): return 1\n")
    app = project.load("app", "from util import one\ndef f(): return one()\n")
    problem = project.refuses(
        "app", "import one", "import one, two", "one()", "two()", reason="exception"
    )
    assert ("ImportError" in problem.message, app.f()) == (True, 1)
    project.patch("util", "return 1", "return 1\ndef two(): return 2")
    assert (app.f(), project.status("app").state) == (2, "patched")


@pytest.mark.parametrize(("start", "newline"), [(b"\xef\xbb\xbf", b"\n"), (b"", b"\r\n")])
def test_a_bom_or_crlf_changes_nothing(project, start, newline):
    app = project.load("app", "def f():\n    return 'é'\n")
    project.path("app").write_bytes(
        start + "def f():\n    return 'ü'\n".encode().replace(b"\n", newline)
    )
    project.host.sync()
    assert (app.f(), inspect.getsource(app.f)) == ("ü", "def f():\n    return 'ü'\n")


def test_top_level_code_that_has_called_a_patched_function_gets_a_warning(project, logged):
    app = project.load(
        "app", "def size(): return 1\ndef build(): return [size()]\nTABLE = build()\n"
    )
    project.patch("app", "return 1", "return 2")
    assert (app.TABLE, app.build()) == ([1], [2])
    assert "app.py:3 has called size(), and it does not run again" in logged[-1]
