"""Plans the imports, functions and methods that a new version adds, and its classes' details."""

from __future__ import annotations

import abc
import ast
import functools
from typing import Any

from hotplug.extensions.inplace import codes, live
from hotplug.extensions.inplace.changes import constants, headers
from hotplug.extensions.inplace.comparison import ItemPair
from hotplug.extensions.inplace.live import Namespace
from hotplug.extensions.inplace.outline import Item, dotted
from hotplug.extensions.inplace.plan import PatchPlan
from hotplug.patching.attributes import ABSENT, is_a

_READ_WHEN_A_CLASS_IS_MADE = (
    *("__eq__", "__new__", "__init_subclass__", "__class_getitem__", "__set_name__"),
    *("__post_init__", "model_post_init", "_generate_next_value_"),
)
_INDIFFERENT_TO_METHODS = ("builtins", "abc", "enum", "typing", "pydantic.", "django.db.models.")
"""The metaclasses and `__init_subclass__` methods of these modules ignore a plain method."""


def plan_addition(plan: PatchPlan, item: Item, namespace: Namespace) -> None:
    with headers.reporting_errors(plan, item):
        if item.context.classes:
            _plan_method(plan, item, namespace)
            return
        current = plan.bound_in(namespace).get(item.name, namespace.get(item.name, ABSENT))
        if current is not ABSENT and item.kind != "import":
            raise plan.new.refusal(item.line, f"{item.name} is new here, but the module has one")
        value = _value_of(plan, item, namespace)
    if current is ABSENT:
        constants.plan_new_name(plan, item, namespace, value)
    elif current is not value:
        raise plan.new.refusal(item.line, f"this import gives {item.name} another meaning")


def plan_docstring(plan: PatchPlan, match: ItemPair, namespace: Namespace) -> None:
    names: Namespace = {}
    if ast.get_docstring(match.new.node, clean=False) is not None:
        exec(compile(ast.Module(match.new.node.body[:1], []), "<hotplug>", "exec"), {}, names)
    if use := plan.new.usage.top_level_read("__doc__"):
        raise plan.new.refusal(use.line, "a docstring has changed, and top-level code reads it")
    if not match.new.context.classes:
        plan.bind(namespace, "__doc__", names.get("__doc__"))
    elif owner := headers.owner_of(match.new, namespace):
        plan.set(owner, "__doc__", names.get("__doc__"))


def plan_class_lines(plan: PatchPlan, namespace: Namespace) -> None:
    """Move each class's `__firstlineno__`, by which `inspect` finds it from Python 3.13."""
    for key, item in plan.new.outline.items.items():
        if item.kind == "class" and (was := plan.old.outline.items[key].line) != item.line:
            found = live.resolve(namespace, item.qualname.split("."))
            if is_a(found, type) and vars(found).get("__firstlineno__") == was:
                plan.set(found, "__firstlineno__", item.line)


def _value_of(plan: PatchPlan, item: Item, namespace: Namespace) -> Any:
    if item.kind == "import":
        return headers.run_import(plan, item, namespace)
    if item.kind == "constant":
        return live.evaluate(item.node.value, {})
    return _new_function(plan, item, namespace, {})


def _new_function(plan: PatchPlan, item: Item, namespace: Namespace, siblings: Namespace) -> Any:
    if decorator := headers.unknown_decorator(plan, item, namespace):
        why = f"{item.qualname}() is new, and its decorator @{ast.unparse(decorator)} would run"
        raise plan.new.refusal(item.line, why)
    value: Any = headers.make_function(plan, item, item.node, namespace)
    start = (item.name, item.line)
    code = next(code for code in codes.walk(plan.new.code) if codes.start_of(code) == start)
    if code.co_freevars != value.__code__.co_freevars:
        raise plan.new.refusal(item.line, f"{item.qualname}() is new, and uses a type parameter")
    plan.codes[value] = code
    names = headers.visible_names(plan, item, namespace) | siblings
    for decorator in reversed(item.node.decorator_list):
        value = live.evaluate(decorator, namespace, names)(value)
    return value


def _plan_method(plan: PatchPlan, item: Item, namespace: Namespace) -> None:
    owner, name = headers.owner_of(item, namespace), headers.stored_name(item)
    if owner is None:
        why = f"the program has no class {item.context.classes[-1].name} to add {item.name}() to"
        raise plan.new.refusal(item.line, why)
    if reason := _why_no_method(item, owner):
        raise plan.new.refusal(item.line, f"{item.qualname}() is new, and {reason}")
    siblings = plan.added_to(owner)
    value = siblings[name] = _new_function(plan, item, namespace, siblings)
    if is_a(value, functools.cached_property):
        value.__set_name__(owner, name)
    plan.set(owner, name, value)
    plan.afterwards.append(functools.partial(_update_abstract_methods, owner))


def _why_no_method(item: Item, owner: type) -> str | None:
    """Say why a class would have come out otherwise, had it been made with this method."""
    is_accessor = any(dotted(each)[:1] == (item.name,) for each in item.node.decorator_list)
    if headers.stored_name(item) in vars(owner) and not is_accessor:
        return "the class already has something of that name"
    if item.name in _READ_WHEN_A_CLASS_IS_MADE or vars(owner).get("_is_protocol"):
        return "that takes effect when the class is made"
    for decorator in item.context.classes[-1].decorator_list:
        is_known = dotted(getattr(decorator, "func", decorator))[-1:] in (
            ("dataclass",),
            ("final",),
        )
        if not is_known or item.name in getattr(owner, "__dataclass_fields__", ()):
            return f"@{ast.unparse(decorator)} has seen the class without it"
    makers = [type(owner), *(b for b in owner.__mro__[1:] if "__init_subclass__" in vars(b))]
    for maker in makers:
        if not f"{maker.__module__}.".startswith(_INDIFFERENT_TO_METHODS):
            return f"{maker.__name__} has seen the class without it"
    return None


def _update_abstract_methods(owner: type) -> None:
    abc.update_abstractmethods(owner)
    subclasses: list[type] = type.__subclasses__(owner)
    for subclass in subclasses:
        _update_abstract_methods(subclass)
