"""Plans the new code of every function object that a file has made, closures included."""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from types import CodeType, FunctionType

from hotplug.extensions.inplace import codes, live
from hotplug.extensions.inplace.changes import free_variables, signatures
from hotplug.extensions.inplace.codes import Pair
from hotplug.extensions.inplace.comparison import ItemPair
from hotplug.extensions.inplace.dependents import Definition
from hotplug.extensions.inplace.modules import CodeIndex, EarlierCode
from hotplug.extensions.inplace.outline import dump
from hotplug.extensions.inplace.plan import PatchPlan
from hotplug.patching import layers, running
from hotplug.patching.attributes import ABSENT, is_a


class BodyPlanner:
    """Adds the functions that both versions have to a plan. A place is an index in `_pairs`."""

    def __init__(self, plan: PatchPlan) -> None:
        self._plan, self._file = plan, plan.file
        found = {f for each in self._file.namespaces for f in live.functions_by_name(each)}
        self._functions = self._file.own(found | set(self._file.functions))
        # This comes before anything here holds a code object, because it counts their references.
        self._held = live.held_elsewhere(self._file.known_code(), self._functions)
        self._index = CodeIndex(self._file, plan.old)
        matches = plan.edit.functions
        moves = {(old.name, old.line): new.line for old, new in matches}
        self._pairs = codes.pair_all(plan.old.code, plan.new.code, moves)
        self._matches = {(match.new.name, match.new.line): match for match in matches}
        self._lines = plan.old.data.splitlines(), plan.new.data.splitlines()
        self._by_place: dict[int | None, list[FunctionType]] = {}
        self._fitted: list[tuple[CodeType, CodeType]] = []

    def run(self) -> None:
        stale = {place: pair for place, pair in enumerate(self._pairs) if self._is_stale(pair)}
        self._find_functions(stale)
        for place, pair in stale.items():
            functions = self._by_place.get(place, [])
            if match := self._match_of(pair):
                self._plan_definition(pair, match, functions)
            elif functions and codes.is_nested(pair.old):
                self._check_closures(pair)
            if pair.new:
                for function in functions:
                    self._plan_code(function, pair.new)
            if pair.is_changed_itself and codes.is_named_function(pair.old):
                self._note_change(pair, functions)
        self._carry_earlier_code()

    def _match_of(self, pair: Pair) -> ItemPair | None:
        is_defined = pair.new and not codes.is_nested(pair.new)
        return self._matches.get(codes.start_of(pair.new)) if pair.new and is_defined else None

    def _is_stale(self, pair: Pair) -> bool:
        if not codes.is_function(pair.old):
            return False
        if not self._fits(pair):  # Its decorators and defaults are part of the code round it.
            return True
        if not pair.is_identical:
            return True
        match = self._match_of(pair)
        return bool(match and not self._has_same_header_text(match) and signatures.differ(match))

    def _has_same_header_text(self, match: ItemPair) -> bool:
        """This spares comparing the trees of most signatures."""
        old, new = (
            lines[item.node.lineno - 1 : item.node.body[0].lineno]
            for item, lines in zip(match, self._lines, strict=True)
        )
        return old == new

    # Finding the function objects.

    def _find_functions(self, stale: dict[int, Pair]) -> None:
        self._sort_functions()
        in_doubt = {self._index.place_of(code) for code in self._held}
        unseen = {place for place in stale if place not in self._by_place}
        in_doubt |= {place for place in unseen if not codes.is_nested(stale[place].old)}
        if not stale or (in_doubt.isdisjoint(stale) and len(self._file.namespaces) == 1):
            return
        self._search_heap()
        if any(self._by_place.get(p) and not self._fits(stale[p]) for p in stale):
            self._functions, self._by_place = set(), {}
            gc.collect()  # A closure that is only garbage must not stand in the way.
            self._functions = set(self._file.functions)
            self._search_heap()
        if live.is_heap_frozen():
            self._check_frozen(stale)

    def _search_heap(self) -> None:
        for namespace in self._file.namespaces:
            self._functions |= live.all_functions(namespace) | live.functions_by_name(namespace)
        self._functions = self._file.own(self._functions)
        self._sort_functions()

    def _sort_functions(self) -> None:
        self._by_place = defaultdict(list)
        for function in self._functions:
            self._by_place[self._index.place_of(layers.original_code(function))].append(function)

    @staticmethod
    def _fits(pair: Pair) -> bool:
        """Whether the closures of this code can take the change without a word."""
        return not (codes.is_nested(pair.old) and pair.parent and pair.parent.is_changed_itself)

    def _check_frozen(self, stale: dict[int, Pair]) -> None:
        on_stacks = {id(frame.f_code) for frame in running.frames()}
        places = {self._index.place_of(code) for code in self._held if id(code) not in on_stacks}
        for place, pair in stale.items():
            if place in places and pair.is_changed and place not in self._by_place:
                why = f"gc.freeze() hides the functions made from {pair.old.co_qualname}()"
                raise self._plan.new.refusal(_line(pair), why)

    # Functions and methods that top-level code defines.

    def _plan_definition(self, pair: Pair, match: ItemPair, functions: list[FunctionType]) -> None:
        if pair.is_changed or signatures.differ(match):
            self._check_defined(match, functions)
            signatures.plan(self._plan, pair, match, functions)

    def _check_defined(self, match: ItemPair, functions: list[FunctionType]) -> None:
        (old, new), line = match, self._plan.running_line
        if line is not None and line <= max(old.line, old.context.loop_end):
            why = f"the running top-level code has not yet defined {new.qualname}()"
            raise self._plan.new.refusal(new.line, f"{why}, and will define the old one")
        if functions:
            return
        if self._is_rewritten(new.qualname):
            why = f"{new.qualname}() runs code that a decorator or an import hook has rewritten"
            raise self._plan.new.refusal(new.line, why)
        parts = new.qualname.split(".")
        is_absent = all(live.resolve(each, parts) is ABSENT for each in self._file.namespaces)
        if not new.context.is_conditional and (is_absent or new.node.decorator_list):
            why = f"the program has no function {new.qualname}() to change"
            raise self._plan.new.refusal(new.line, why)

    def _is_rewritten(self, qualname: str) -> bool:
        unknown = map(layers.original_code, self._by_place.get(None, ()))
        return any(code.co_qualname == qualname for code in unknown)

    # Closures.

    def _check_closures(self, pair: Pair) -> None:
        """Refuse a change that the closures which exist already cannot follow."""
        old, new, name = pair.old, pair.new, pair.old.co_qualname
        if old.co_name == "__annotate__":
            return
        if new is None:
            why = f"the program still holds {name}(), which the new code no longer makes"
        elif codes.parameters(old) != codes.parameters(new) or self._headers_differ(pair, new):
            why = f"the signature or a decorator of {name}() has changed, and it is already made"
        else:
            return
        raise self._plan.new.refusal(_line(pair), why)

    def _headers_differ(self, pair: Pair, new: CodeType) -> bool:
        if (pair.old.co_flags ^ new.co_flags) & layers.KINDS:
            return True
        if self._fits(pair):
            return False
        versions = ((self._plan.old, pair.old), (self._plan.new, new))
        one, other = (
            free_variables.function_at(source.outline.tree, codes.start_of(code))
            for source, code in versions
        )
        if not (one and other):
            return False
        return dump([one.args, *one.decorator_list]) != dump([other.args, *other.decorator_list])

    def _has_closures(self, pair: Pair) -> bool:
        inside = {id(code) for code in codes.walk(pair.old)} - {id(pair.old)}
        places = (place for place, each in enumerate(self._pairs) if id(each.old) in inside)
        return any(self._by_place.get(place) for place in places)

    # All kinds of function.

    def _plan_code(self, function: FunctionType, code: CodeType) -> None:
        wanted = layers.original_code(function).co_freevars
        if code.co_freevars != wanted:
            owner = live.resolve(function.__globals__, code.co_qualname.split(".")[:-1])
            owner = owner if is_a(owner, type) else None
            if not (fitted := free_variables.fitted(code, wanted, self._plan.new, owner)):
                names = ", ".join(sorted(set(wanted) ^ set(code.co_freevars)))
                why = f"{code.co_qualname}() is already made, with other outer variables ({names})"
                raise self._plan.new.refusal(code.co_firstlineno, why)
            self._fitted.append((fitted, code))
            code = fitted
        self._plan.codes[function] = code

    def _note_change(self, pair: Pair, functions: list[FunctionType]) -> None:
        plan, name = self._plan, pair.old.co_qualname
        plan.changed.append(Definition(self._file, name))
        plan.names.append(name)
        plan.outdated += {id(c): c for c in map(layers.original_code, functions)}.values()
        plan.outdated += self._earlier_versions(pair)
        if not functions and pair.parent:  # A running call of the enclosing code makes it anew.
            plan.outdated += [pair.parent.old, *self._earlier_versions(pair.parent)]
        if pair.new and self._has_closures(pair):
            self._check_factory(pair, pair.new)
            plan.notes.append(
                f"the closures that {name}() has already made keep the values that it gave them; "
                "if those matter, restart the program"
            )

    def _check_factory(self, pair: Pair, new: CodeType) -> None:
        """Refuse a new decorated function, such as a route, in a function that has made others."""
        known = {id(each.new) for each in self._pairs}
        for code in (child for child in codes.children(new) if id(child) not in known):
            node = free_variables.function_at(self._plan.new.outline.tree, codes.start_of(code))
            if node and node.decorator_list:
                why = f"{code.co_qualname}() is new and decorated, and {new.co_name}() has run"
                raise self._plan.new.refusal(code.co_firstlineno, why)

    def _earlier_versions(self, pair: Pair) -> list[CodeType]:
        place = next(place for place, each in enumerate(self._pairs) if each is pair)
        found = (each.code() for each in self._file.earlier.values() if each.successor == place)
        return list(filter(None, found))

    def _carry_earlier_code(self) -> None:
        """Note what each code object that is in use stands for once the patch is applied."""
        plan, earlier = self._plan, self._plan.earlier
        places = {id(code): place for place, code in enumerate(codes.walk(plan.new.code))}
        tops = [*self._file.known_code(), *map(layers.original_code, self._functions)]
        for code in {id(code): code for top in tops for code in codes.walk(top)}.values():
            place, known = self._index.place_of(code), self._file.earlier_code(code)
            if place is not None or known:
                successor = None if place is None else places.get(id(self._pairs[place].new))
                data = known.data if known else plan.old.data
                earlier[id(code)] = EarlierCode(weakref.ref(code), successor, data)
        for fitted, usual in self._fitted:
            for code, twin in zip(codes.walk(fitted), codes.walk(usual), strict=True):
                earlier[id(code)] = EarlierCode(weakref.ref(code), places[id(twin)], plan.new.data)


def _line(pair: Pair) -> int:
    """Return the line in the new version of some code, or else of the code round it."""
    while pair.new is None and pair.parent:
        pair = pair.parent
    return pair.new.co_firstlineno if pair.new else 1
