"""Plans a literal constant's new value, in its module and wherever `from x import Y` copied it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from hotplug.base import paths
from hotplug.extensions.inplace import live
from hotplug.extensions.inplace.changes import headers
from hotplug.extensions.inplace.comparison import ItemPair
from hotplug.extensions.inplace.dependents import Definition, Dependents
from hotplug.extensions.inplace.live import Namespace
from hotplug.extensions.inplace.modules import ImportedFile, mentioning
from hotplug.extensions.inplace.outline import Item
from hotplug.extensions.inplace.plan import PatchPlan
from hotplug.extensions.inplace.source import FileVersion
from hotplug.extensions.inplace.usage import FromImport, Use
from hotplug.patching import attributes
from hotplug.patching.attributes import is_a
from hotplug.patching.running import referrers

_READ_BY_IMPORTS = ("__path__", "__package__", "__name__", "__file__")


class Binding(NamedTuple):
    """A name in a module."""

    file: ImportedFile
    namespace: Namespace
    name: str


def plan_constant(plan: PatchPlan, match: ItemPair, namespace: Namespace) -> None:
    item = match.new
    if why := _why_not_constant(plan, match, namespace):
        raise plan.new.refusal(item.line, why)
    with headers.reporting_errors(plan, item):
        value = live.evaluate(item.node.value, {})
    bindings = _with_copies(plan, Binding(plan.file, namespace, item.name))
    readers = [reader for binding in bindings for reader in _readers(plan, item, binding)]
    dependents = Dependents(plan.files, readers)
    for reader, caller in dependents.finished_calls.items():
        why = f"{caller} has read {item.name}, through {reader.qualname}()"
        raise plan.new.refusal(item.line, why)
    if compiled := dependents.compiled():
        raise plan.new.refusal(item.line, f"{compiled.qualname}() was compiled with {item.name}")
    if holder := _other_holder(plan, item.name, namespace):
        raise plan.new.refusal(item.line, f"{holder} has a copy of {item.name}")
    for binding in bindings:
        plan.bind(binding.namespace, binding.name, value)
    plan.readers += readers


def check_new_readers(plan: PatchPlan, together: list[PatchPlan]) -> None:
    """Refuse if another file of the same save gains a default such as `config.RATE`."""
    for item in (match.new for match in plan.edit.constants):
        for other in (each for each in together if each is not plan):
            known = {use.parts for use in _top_level_uses(other.old, item.name)}
            for use in _top_level_uses(other.new, item.name):
                if len(use.parts) > 1 and use.parts not in known:
                    why = f"top-level code at {other.new.place(use.line)} would read the old"
                    raise plan.new.refusal(item.line, f"{why} {item.name}")


def _top_level_uses(source: FileVersion, name: str) -> list[Use]:
    uses = source.usage.uses.get(name, []) if source.mentions(name) else []
    return [use for use in uses if not use.position.owner]


def plan_new_name(plan: PatchPlan, item: Item, namespace: Namespace, value: object) -> None:
    """Bind a new name, also in the modules that import `*` from this one."""
    if item.name.isupper() and (holder := _settings_holder(plan, namespace)):
        why = f"{item.name} is new, and {holder} has already copied this module's settings"
        raise plan.new.refusal(item.line, why)
    pending, seen = [namespace], {id(namespace)}
    while pending:
        plan.bind(source := pending.pop(), item.name, value)
        for file, importer, _ in _importers(plan, source, "*"):
            if id(importer) in seen or not _is_exported(source, item.name):
                continue
            if (importer | plan.bound_in(importer)).get(item.name, value) is not value:
                why = f"{item.name} is new, and {file.name} imports * and has one of its own"
                raise plan.new.refusal(item.line, why)
            seen.add(id(importer))
            pending.append(importer)


def _why_not_constant(plan: PatchPlan, match: ItemPair, namespace: Namespace) -> str | None:
    name, line = match.new.name, plan.running_line
    if name not in namespace or (line is not None and line <= match.old.line):
        return (
            f"the running top-level code has not yet defined {name}, and will give it the old value"
        )
    if plan.new.usage.bindings[name] > 1:
        return f"top-level code assigns {name} more than once"
    if use := plan.new.usage.top_level_read(name):
        return f"top-level code reads {name} at line {use.line}, and it does not run again"
    if name in _READ_BY_IMPORTS or (name == "__all__" and any(_importers(plan, namespace, "*"))):
        return f"imports have already used {name}"
    if not live.is_same_literal(namespace[name], live.evaluate(match.old.node.value, {})):
        return f"{name} is a variable, which the program has changed since it was set here"
    return None


def _with_copies(plan: PatchPlan, original: Binding) -> list[Binding]:
    found, value = [original], original.namespace[original.name]
    for _, namespace, name in found:
        wanted = [name, "*"] if _is_exported(namespace, name) else [name]
        for file, importer, statement in (
            i for w in wanted for i in _importers(plan, namespace, w)
        ):
            alias = name if statement.name == "*" else statement.alias
            is_known = any(each.namespace is importer and each.name == alias for each in found)
            if not is_known and file.serving:
                _check_copy(plan, original.name, Binding(file, importer, alias), statement)
                if importer.get(alias) is value:
                    found.append(Binding(file, importer, alias))
    return found


def _check_copy(plan: PatchPlan, name: str, copy: Binding, statement: FromImport) -> None:
    source = copy.file.serving
    if source and source.usage.bindings[copy.name] > (statement.name != "*"):
        why = f"{source.place(statement.line)} imports {name}, and that module assigns it as well"
        raise plan.new.refusal(_line_of(plan, name), why)


def _line_of(plan: PatchPlan, name: str) -> int:
    return next(match.new.line for match in plan.edit.constants if match.new.name == name)


def _importers(
    plan: PatchPlan, exporter: Namespace, name: str
) -> Iterator[tuple[ImportedFile, Namespace, FromImport]]:
    """Yield each top-level statement that imports a name, or `*`, from a module."""
    for file, source in mentioning(plan.files, name):
        if name == "*" and not source.may_import_all():
            continue
        for statement in (each for each in source.usage.imports if each.name == name):
            for namespace in file.namespaces:
                if live.imported_namespace(statement.module, namespace) is exporter:
                    yield file, namespace, statement


def _is_exported(namespace: Namespace, name: str) -> bool:
    return name in namespace["__all__"] if "__all__" in namespace else not name.startswith("_")


def _readers(plan: PatchPlan, item: Item, binding: Binding) -> Iterator[Definition]:
    """Yield the functions that read a name. Refuse if top-level code has kept its value."""
    for file, source in mentioning(plan.files, binding.name):
        for use in source.usage.uses.get(binding.name, ()):
            if not any(_reads(use, namespace, binding) for namespace in file.namespaces):
                continue
            if use.position.owner:
                yield Definition(file, use.position.owner)
            elif not _reads_again(use, file):
                why = f"top-level code at {source.place(use.line)} reads {item.name}"
                raise plan.new.refusal(item.line, f"{why}, and it does not run again")


def _reads(use: Use, namespace: Namespace, binding: Binding) -> bool:
    if len(use.parts) == 1:
        return namespace is binding.namespace
    module = live.resolve(namespace, use.parts[:-1])
    return is_a(module, ModuleType) and attributes.namespace_of(module) is binding.namespace


def _reads_again(use: Use, file: ImportedFile) -> bool:
    """Whether a top-level read is in the body of a loop that is still running."""
    line = file.running_line()
    return use.position.is_in_loop and line is not None and line <= use.position.ends_at


def _other_holder(plan: PatchPlan, name: str, namespace: Namespace) -> str | None:
    """Name what has a copy of this constant outside the covered files, as settings objects do."""
    for table in _tables_with_copies(plan, {name: namespace[name]}):
        if "__builtins__" in table:
            path = table.get("__file__")
            is_users = isinstance(path, str) and not paths.is_library(path)
            if is_users and all(file.path != path for file in plan.files):
                return f"the module {table.get('__name__')}"
        elif name.isupper() and (holder := _describe_settings(table, namespace)):
            return holder
    return None


def _settings_holder(plan: PatchPlan, namespace: Namespace) -> str | None:
    tables = _tables_with_copies(plan, _settings(namespace))
    return next(filter(None, (_describe_settings(table, namespace) for table in tables)), None)


def _tables_with_copies(plan: PatchPlan, values: Namespace) -> Iterator[Any]:
    """Yield the dictionaries, outside the covered files, that have any of these very entries."""
    known = [values, *plan.bound.values(), *(n for file in plan.files for n in file.namespaces)]
    ids = set(map(id, known))
    for table in referrers(*values.values()) if values else ():
        is_other = is_a(table, dict) and id(table) not in ids
        if is_other and any(dict.get(table, name, table) is each for name, each in values.items()):
            yield table


def _settings(namespace: Namespace) -> Namespace:
    return {name: value for name, value in list(namespace.items()) if name.isupper()}


def _describe_settings(table: Any, namespace: Namespace) -> str | None:
    """A framework copies all the settings of a module, so one equal entry may be chance."""
    if type(table) is Counter:  # hotplug itself counts names.
        return None
    if "__builtins__" in table or "__module__" in table:
        return None
    if all(name in table for name in _settings(namespace)):
        return "a settings object" if type(table) is dict else f"a {type(table).__name__} object"
    return None
