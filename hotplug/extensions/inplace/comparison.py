"""Compares the top-level code of two versions of a file, and refuses what no patch can do."""

from __future__ import annotations

import ast
from typing import NamedTuple

from hotplug.extensions.inplace.outline import Item, Key, dump
from hotplug.extensions.inplace.source import FileVersion

_NOUNS = {"function": "function", "class": "class", "import": "import of", "constant": "constant"}


class ItemPair(NamedTuple):
    """One item in both versions."""

    old: Item
    new: Item


class Edit(NamedTuple):
    """How two versions differ, if their text gives no reason to refuse."""

    old: FileVersion
    new: FileVersion
    functions: list[ItemPair]
    """These are all that both versions have. Their code tells which have changed."""
    constants: list[ItemPair]
    docstrings: list[ItemPair]
    added: list[Item]


def compare(old: FileVersion, new: FileVersion) -> Edit:
    """Raises `LoadError` for a difference that needs a restart."""
    before, after = old.outline.items, new.outline.items
    removed = {key: item for key, item in before.items() if key not in after}
    added = [item for key, item in after.items() if key not in before]
    for item in added:
        if why := _why_not_added(item, list(removed.values()), new):
            raise new.refusal(item.line, why)
    for key, item in removed.items():
        raise new.refusal(_line_after(key, old, new), f"{_describe(item)} was removed")
    _check_order(old, new)
    matches = [ItemPair(item, after[key]) for key, item in before.items()]
    return Edit(
        old,
        new,
        [match for match in matches if match.new.kind == "function"],
        [m for m in matches if m.new.kind == "constant" and _differ_in_value(*m)],
        [m for m in matches if m.new.kind == "docstring" and _differ_in_docstring(*m)],
        added,
    )


def _why_not_added(item: Item, removed: list[Item], new: FileVersion) -> str | None:
    was = next((each for each in removed if item.name and each.qualname == item.qualname), None)
    if was and was.kind == item.kind == "function" and _differ_in_decorators(was, item):
        return f"a decorator of {item.qualname}() has changed"
    if was and was.kind == item.kind == "class":
        return f"the bases or decorators of the class {item.qualname} have changed"
    if was:
        return f"the definition of {item.qualname} has changed"
    if item.kind == "class":
        return f"the class {item.qualname} is new"
    if item.kind in ("statement", "block") and item.context.classes:
        return f"the fields of the class {item.context.classes[-1].name} have changed"
    if item.kind in ("statement", "block"):
        return "this top-level statement is new or has changed, and top-level code runs only once"
    if item.context.is_conditional:
        return f"{_describe(item)} is new, inside a top-level block that has already run"
    if item.kind == "import" and (item.name == "*" or _is_future_import(item)):
        return "this import is new, and it affects the whole module"
    if not item.context.classes and (use := new.usage.top_level_read(item.name)):
        # `import os.path` beside `import os` changes nothing for the code that reads `os`.
        is_repeated = item.kind == "import" and new.outline.count(item.name) > 1
        if not is_repeated and not _is_in_a_function_header(use.line, new):
            return f"{item.name} is new, and top-level code reads it at line {use.line}"
    return None


def _is_in_a_function_header(line: int, source: FileVersion) -> bool:
    """Whether a line is a function's own. The patch evaluates those that are new or changed."""
    key = source.outline.key_at(line)
    return key is not None and source.outline.items[key].kind == "function"


def _check_order(old: FileVersion, new: FileVersion) -> None:
    before = list(old.outline.items)
    after = [key for key in new.outline.items if key in old.outline.items]
    if before == after:
        return
    fixed = {key for key in after if not _may_move(new.outline.items[key], new)}
    pairs = zip(*([key for key in keys if key in fixed] for keys in (before, after)), strict=True)
    for was, now in pairs:
        if was != now:
            line = new.outline.items[now].line
            raise new.refusal(line, "top-level statements have changed their order")


def _may_move(item: Item, source: FileVersion) -> bool:
    """Whether an item does the same wherever it stands."""
    if item.kind not in ("function", "constant") or getattr(item.node, "decorator_list", None):
        return False
    return source.outline.count(item.qualname) == 1 and not source.usage.top_level_read(item.name)


def _line_after(key: Key, old: FileVersion, new: FileVersion) -> int:
    """Return the line of the new version at which a removed item would have stood."""
    keys, kept = list(old.outline.items), new.outline.items
    index = keys.index(key)
    neighbours = (each for each in (*keys[index:], *reversed(keys[:index])) if each in kept)
    return kept[next(neighbours)].line


def _describe(item: Item) -> str:
    if item.kind in _NOUNS:
        return f"the {_NOUNS[item.kind]} {item.qualname}"
    return f"the statement `{ast.unparse(item.node).splitlines()[0][:60]}`"


def _is_future_import(item: Item) -> bool:
    return getattr(item.node, "module", None) == "__future__"


def _differ_in_decorators(old: Item, new: Item) -> bool:
    return dump(old.node.decorator_list) != dump(new.node.decorator_list)


def _differ_in_value(old: Item, new: Item) -> bool:
    return dump(old.node.value) != dump(new.node.value)


def _differ_in_docstring(old: Item, new: Item) -> bool:
    return ast.get_docstring(old.node, clean=False) != ast.get_docstring(new.node, clean=False)
