"""The patch planner, on two versions of a file with a line of `====` between them.

Any pair that compiles is compared. A pair that is safe to run is also imported and patched, and
must then have the functions and constants that a fresh import of the new version has.
"""

import ast
import builtins
import dis
import types
import warnings

from hotplug.base.errors import LoadError
from hotplug.extensions.inplace import plan, planning
from hotplug.extensions.inplace.comparison import compare
from hotplug.extensions.inplace.modules import ImportedFile
from hotplug.extensions.inplace.source import FileVersion

from parsers.target import Parser

_BUILTINS = ("__build_class__", "__import__", "property", "classmethod", "staticmethod", "int")
_MODULES = ("math", "string")
_MAY_NOT_END = (ast.While, ast.For, ast.comprehension, ast.Pow, ast.LShift, ast.Mult)
_UNCOMPILABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


def check_patch(data: bytes) -> bool:
    before, _, after = data.partition(b"\n====\n")
    old, new = FileVersion("/fuzzed.py", before), FileVersion("/fuzzed.py", after)
    with warnings.catch_warnings(action="ignore"):
        if not _compiles(old):
            return False
        try:
            return _patch(old, new)
        except LoadError as refusal:
            assert refusal.problem.reason in ("syntax", "restart-needed", "exception")
            return False


def _patch(old: FileVersion, new: FileVersion) -> bool:
    file, is_valid = ImportedFile(old.path, old), _compiles(new)
    if is_valid:
        compare(old, new)
    patched, fresh = _imported(old), _imported(new) if is_valid else {}
    if patched is None or fresh is None:
        return False
    file.add_namespace(patched)
    planner = planning.Planner([file])
    planner.add(file, new)
    planner.finish()
    if problem := planner.problems.get(file):
        assert "hotplug has failed" not in problem.message
        raise LoadError(problem)
    plan.apply(planner.plans)
    for item in new.outline.items.values():
        # A method's first use of `super` is rewritten, as the function has no cell for its class.
        if item.kind in ("function", "constant") and "'super'" not in ast.dump(item.node):
            assert _described(patched, item.qualname) == _described(fresh, item.qualname), item
    return True


def _compiles(source: FileVersion) -> bool:
    try:
        return bool(source.code)
    except _UNCOMPILABLE:
        return False


def _imported(source: FileVersion) -> dict | None:
    if not all(map(_is_safe, ast.walk(source.parse()))):
        return None
    allowed = {name: getattr(builtins, name) for name in _BUILTINS}
    namespace = {"__name__": "fuzzed", "__builtins__": allowed}
    try:
        exec(source.code, namespace)
    except Exception:
        return None
    return namespace


def _is_safe(node: ast.AST) -> bool:
    """Whether a piece of code ends soon, and reaches nothing outside its own module."""
    if isinstance(node, ast.Import):
        return all(alias.name in _MODULES for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return node.module in _MODULES and not node.level
    name = getattr(node, "attr", "") or getattr(node, "id", "")
    return not isinstance(node, _MAY_NOT_END) and not name.startswith("_")


def _described(namespace: dict, qualname: str) -> object:
    first, *others = qualname.split(".")
    value = namespace.get(first)
    for name in others:
        value = getattr(value, "__dict__", {}).get(name)
    value = getattr(value, "fget", None) or getattr(value, "__func__", value)
    if isinstance(value, types.FunctionType):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return _instructions(value.__code__), value.__doc__, list(map(_literal, defaults))
    return _literal(value)


def _instructions(code: types.CodeType) -> list[tuple]:
    """A patched method may keep a free variable that it no longer uses, which moves its jumps."""
    return [
        (each.opname, each.positions.lineno, each.opcode in dis.hasjrel or _literal(each.argval))
        for each in dis.get_instructions(code)
        if each.opname != "COPY_FREE_VARS"
    ]


def _literal(value: object) -> object:
    return repr(value) if isinstance(value, int | float | str | bytes) else type(value).__name__


_FUNCTIONS = b'''"""Prices."""
import math
RATE = 0.2
def total(n, step=1, *, least=RATE):
    return math.floor(n + RATE)
async def later(): yield 1
'''
_CLASSES = b"""class Cart:
    items = 3
    def total(self): return super().total() + 1
    @property
    def size(self): return 1
    @classmethod
    def make(cls, n=1): return cls()
"""
_CLOSURES = b"""def twice(f):
    def inner(*a): return f(f(*a))
    return inner
@twice
def step(n): return n + 1
if step: half = lambda n: n / 2
"""
_EDITS = [
    (_FUNCTIONS, _FUNCTIONS.replace(b"step=1", b"step=2") + b"import string\nNAMES = {'a': 1}\n"),
    (_CLASSES, _CLASSES.replace(b"1", b"2") + b"    def new(self): pass\n"),
    (_CLOSURES, b"\n" + _CLOSURES.replace(b"f(f(*a))", b"f(*a)")),
    (b"A = 1\ndef f(a=2): A", b"A = 3\ndef f(a=4): a"),
]
_WORDS = [
    *(b"\n", b"    ", b"def f(): pass\n", b"class A: pass\n", b"A = 1\n", b"del A\n", b"@twice\n"),
    *(b"lambda: ", b"global A; ", b"(A := 2)", b": int", b"\r", b"\x0c", b"\0", b"\xff", b";"),
    *(b"# coding: latin-1\n", b"# coding: hex\n", b"\xef\xbb\xbf", b"-" * 900, b"+1" * 900),
]

PARSERS = {"patch": Parser(check_patch, [b"\n====\n".join(pair) for pair in _EDITS], _WORDS, 100)}
