"""From the new bytes of some files to their plans, or to the reasons why there can be none."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterator

from hotplug.base import log
from hotplug.base.errors import LoadError, Problem
from hotplug.extensions.inplace.changes import additions, constants
from hotplug.extensions.inplace.changes.bodies import BodyPlanner
from hotplug.extensions.inplace.comparison import compare
from hotplug.extensions.inplace.dependents import COMPILERS, Dependents
from hotplug.extensions.inplace.live import Namespace
from hotplug.extensions.inplace.modules import ImportedFile
from hotplug.extensions.inplace.plan import PatchPlan
from hotplug.extensions.inplace.source import FileVersion


class Planner:
    """Plans the files that were saved together. The plans may be applied if there is no problem.

    New imports and defaults run here; nothing else of the program does.
    """

    def __init__(self, files: list[ImportedFile]) -> None:
        self.plans: list[PatchPlan] = []
        self.problems: dict[ImportedFile, Problem] = {}
        self._files = files
        self._bound: dict[int, Namespace] = {}

    def add(self, file: ImportedFile, new: FileVersion) -> None:
        with self._noting_problems(file, new):
            _compile(new)
            if file.serving is None:
                why = "a version of this file that hotplug has not seen, or two versions"
                raise new.refusal(None, f"the program runs {why}")
            self.plans.append(PatchPlan(file, compare(file.serving, new), self._files, self._bound))

    def finish(self) -> None:
        """Plan constants first, so that a new import of one in any file gets its new value."""
        for step in (self._plan_constants, self._plan_additions, self._plan_bodies):
            if not self.problems:
                step()
        if self.problems:
            self._bound.clear()

    def _plan_constants(self) -> None:
        for plan in self.plans:
            edit = plan.edit
            plan.names += [i.qualname for i in (*edit.added, *(m.new for m in edit.constants))]
            with self._noting_problems(plan.file, plan.new):
                constants.check_new_readers(plan, self.plans)
                for namespace in plan.file.namespaces:
                    for match in edit.constants:
                        constants.plan_constant(plan, match, namespace)
                    for match in edit.docstrings:
                        additions.plan_docstring(plan, match, namespace)
                    additions.plan_class_lines(plan, namespace)

    def _plan_additions(self) -> None:
        """A file may import what another one adds, so go round until none gets any further."""
        queues = {
            plan: deque((item, each) for each in plan.file.namespaces for item in plan.edit.added)
            for plan in self.plans
        }
        while True:
            before = sum(map(len, queues.values()))
            self.problems.clear()
            for plan, queue in queues.items():
                with self._noting_problems(plan.file, plan.new):
                    while queue:
                        additions.plan_addition(plan, *queue[0])
                        queue.popleft()
            if len(queues) < 2 or sum(map(len, queues.values())) in (0, before):
                return

    def _plan_bodies(self) -> None:
        for plan in self.plans:
            with self._noting_problems(plan.file, plan.new):
                BodyPlanner(plan).run()
                _check_compiled(plan)

    @contextlib.contextmanager
    def _noting_problems(self, file: ImportedFile, new: FileVersion) -> Iterator[None]:
        try:
            yield
        except LoadError as error:
            self.problems[file] = error.problem
        except Exception:
            log.internal_error(f"planning a patch of {file.name}")
            why = "hotplug has failed to work out this change"
            self.problems[file] = new.refusal(None, why).problem


def _compile(new: FileVersion) -> None:
    try:
        _ = new.code
    except SyntaxError as error:
        message, line, text = f"{type(error).__name__}: {error.msg}", error.lineno, error.text or ""
        detail = f"{new.place(line)}\n  {text.strip()[:240]}".rstrip() if line else ""
        raise LoadError(Problem("syntax", message, new.path, line or None, detail)) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise LoadError(Problem("syntax", f"{type(error).__name__}: {error}", new.path)) from None


def _check_compiled(plan: PatchPlan) -> None:
    if not any(name in sys.modules for name in COMPILERS):
        return
    dependents = Dependents(plan.files, plan.changed)
    if compiled := dependents.compiled():
        name = dependents.functions[compiled].qualname
        lines = (match.new.line for match in plan.edit.functions if match.new.qualname == name)
        why = f"{compiled.qualname}() is compiled, and would go on with the old code of {name}()"
        raise plan.new.refusal(next(lines, None), why)
