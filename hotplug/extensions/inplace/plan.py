"""A patch that is ready to apply. Making one changes nothing, and applying one cannot fail."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from hotplug.extensions.inplace import live
from hotplug.extensions.inplace.comparison import Edit
from hotplug.extensions.inplace.dependents import Definition
from hotplug.extensions.inplace.live import Namespace
from hotplug.extensions.inplace.modules import EarlierCode, ImportedFile
from hotplug.patching import layers


class PatchPlan:
    """The assignments that turn one file's serving version into the new one."""

    def __init__(
        self, file: ImportedFile, edit: Edit, files: list[ImportedFile], bound: dict[int, Namespace]
    ) -> None:
        self.file, self.edit, self.old, self.new = file, edit, edit.old, edit.new
        self.files = files
        """These are all the covered files that the program has imported."""
        self.running_line = file.running_line()
        self.running_scripts = live.running_scripts()
        self.codes: dict[FunctionType, CodeType] = {}
        self.earlier: dict[int, EarlierCode] = {}
        """This becomes the file's `earlier`."""
        self.changed: list[Definition] = []
        """These functions do something else from now on."""
        self.readers: list[Definition] = []
        """These functions read a constant that changes."""
        self.outdated: list[CodeType] = []
        """A call that is running this code misses a change."""
        self.names: list[str] = []
        """The log names these as what has changed."""
        self.notes: list[str] = []
        self.afterwards: list[Callable[[], object]] = []
        self.writes: list[tuple[Any, ...]] = []
        self.bound = bound
        """The new names of each module and class, by its id. Plans that apply together share it."""

    def bind(self, namespace: Namespace, name: str, value: object) -> None:
        self.bound_in(namespace)[name] = value
        self.writes.append((operator.setitem, namespace, name, value))

    def bound_in(self, namespace: Namespace) -> Namespace:
        """Return the names that the plans bind in a module, for new headers to refer to."""
        return self.bound.setdefault(id(namespace), {})

    def added_to(self, owner: type) -> Namespace:
        """Return the methods that the plan adds to a class, for new decorators to refer to."""
        return self.bound.setdefault(id(owner), {})

    def set(self, target: object, name: str, value: object) -> None:
        """Plan to set an attribute of a function or a class, past any metaclass's own code."""
        assign = type.__setattr__ if isinstance(target, type) else setattr
        self.writes.append((assign, target, name, value))


def apply(plans: list[PatchPlan]) -> None:
    """Apply the plans of one or more files in a single step."""
    codes = {function: code for plan in plans for function, code in plan.codes.items()}
    layers.set_together(codes, [write for plan in plans for write in plan.writes])
    for plan in plans:
        plan.bound.clear()  # The next plan must not take these for the program's own copies.
        plan.file.serving, plan.file.earlier = plan.new, plan.earlier
        plan.file.functions.update(plan.codes)
        for action in plan.afterwards:
            action()
