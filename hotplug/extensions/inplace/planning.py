"""From a file's new bytes to a plan, or to the reason why there can be none."""

from __future__ import annotations

import sys

from hotplug.base.errors import LoadError, Problem
from hotplug.extensions.inplace import additions, constants
from hotplug.extensions.inplace.bodies import BodyPlanner
from hotplug.extensions.inplace.comparison import compare
from hotplug.extensions.inplace.dependents import COMPILERS, Dependents
from hotplug.extensions.inplace.modules import ImportedFile
from hotplug.extensions.inplace.plan import Plan
from hotplug.extensions.inplace.source import Source


def prepare(file: ImportedFile, new: Source, files: list[ImportedFile]) -> Plan:
    """Raises `LoadError`. New imports and defaults run here; nothing else of the program does."""
    _compile(new)
    if file.serving is None:
        why = "the program runs a version of this file that hotplug has not seen, or two versions"
        raise new.refusal(None, why)
    plan = Plan(file, edit := compare(file.serving, new), files)
    plan.names += [item.qualname for item in (*edit.added, *(m.new for m in edit.constants))]
    for namespace in file.namespaces:
        for match in edit.constants:
            constants.plan_constant(plan, match, namespace)
        for match in edit.docstrings:
            additions.plan_docstring(plan, match, namespace)
        additions.plan_class_lines(plan, namespace)
        for item in edit.added:
            additions.plan_addition(plan, item, namespace)
    BodyPlanner(plan).run()
    _check_compiled(plan)
    return plan


def _compile(new: Source) -> None:
    try:
        _ = new.code
    except SyntaxError as error:
        message, line, text = f"{type(error).__name__}: {error.msg}", error.lineno, error.text or ""
        detail = f"{new.place(line)}\n  {text.strip()[:240]}".rstrip() if line else ""
        raise LoadError(Problem("syntax", message, new.path, line or None, detail)) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise LoadError(Problem("syntax", f"{type(error).__name__}: {error}", new.path)) from None


def _check_compiled(plan: Plan) -> None:
    if not any(name in sys.modules for name in COMPILERS):
        return
    dependents = Dependents(plan.files, plan.changed)
    if compiled := dependents.compiled():
        name = dependents.functions[compiled].qualname
        lines = (match.new.line for match in plan.edit.functions if match.new.qualname == name)
        why = f"{compiled.qualname}() is compiled, and would go on with the old code of {name}()"
        raise plan.new.refusal(next(lines, None), why)
