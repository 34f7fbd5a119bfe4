"""Compiles a function's new code so that it has the free variables of its old code.

Python cannot change a function's closure. A variable that the new code no longer uses is kept with
a `nonlocal` statement. A method that begins to use `super()` gets its class as a constant.
"""

from __future__ import annotations

import ast
from types import CodeType

from hotplug.extensions.inplace import codes
from hotplug.extensions.inplace.outline import Function, dotted, first_line
from hotplug.extensions.inplace.source import FileVersion

_CLASS = "the class goes here"


def fitted(
    code: CodeType, wanted: tuple[str, ...], source: FileVersion, owner: type | None
) -> CodeType | None:
    """Return code that does what `code` does, with these free variables, if that can be."""
    tree, start = source.parse(), codes.start_of(code)
    if (node := function_at(tree, start)) is None:
        return None
    begins_to_use_super = "__class__" in code.co_freevars and "__class__" not in wanted
    if begins_to_use_super and (owner is None or not _spell_out_super(node)):
        return None
    if unused := sorted(set(wanted) - set(code.co_freevars)):
        used = (n for c in codes.walk(code) for n in (*c.co_names, *c.co_varnames, *c.co_cellvars))
        if not set(unused).isdisjoint(used):
            return None
        node.body.append(ast.copy_location(ast.Nonlocal(unused), node.body[-1]))
    try:
        module = compile(ast.fix_missing_locations(tree), source.path, "exec", dont_inherit=True)
    except SyntaxError:  # The enclosing function no longer has the variable.
        return None
    made = next(each for each in codes.walk(module) if codes.start_of(each) == start)
    return _with_class(made, owner) if made.co_freevars == wanted else None


def function_at(tree: ast.Module, start: codes.Start) -> Function | None:
    functions = (node for node in ast.walk(tree) if isinstance(node, Function))
    return next((node for node in functions if (node.name, first_line(node)) == start), None)


def _spell_out_super(method: Function) -> bool:
    """Turn `super()` into `super(Class, self)`. Return false if the method has no `self`."""
    positional = [*method.args.posonlyargs, *method.args.args]
    pending: list[ast.AST] = list(method.body)
    while pending and positional:
        node = pending.pop()
        if isinstance(node, ast.Call) and dotted(node.func) == ("super",) and not node.args:
            node.args = [ast.Constant(_CLASS), ast.Name(positional[0].arg, ast.Load())]
            node.func = ast.Attribute(ast.Constant(_CLASS + "."), "super", ast.Load())
        # In a nested function, `super()` has another meaning, so that one is left and refused.
        elif not isinstance(node, Function | ast.Lambda | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    return bool(positional)


class _Builtins:
    """Gives `super` without its name being read, which would make `__class__` a free variable."""

    super = super


def _with_class(code: CodeType, owner: type | None) -> CodeType:
    def filled(const: object) -> object:
        if type(const) is CodeType:
            return _with_class(const, owner)
        values = {_CLASS: owner, _CLASS + ".": _Builtins}
        return values.get(const, const) if type(const) is str else const

    return code.replace(co_consts=tuple(map(filled, code.co_consts)))
