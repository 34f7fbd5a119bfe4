"""Which units depend on which, so that a save need not look at every plugin."""

from __future__ import annotations

from collections.abc import Iterable, Set

_NOTHING: frozenset[str] = frozenset()


class DependencyIndex:
    """A graph of unit names that can be followed both ways."""

    def __init__(self) -> None:
        self._dependencies: dict[str, Set[str]] = {}
        self._dependents: dict[str, set[str]] = {}

    def set(self, name: str, dependencies: Set[str]) -> None:
        """Say which names a change to which could alter `name`."""
        before = self._dependencies.pop(name, _NOTHING)
        for other in before - dependencies:
            self._dependents[other].remove(name)
            if not self._dependents[other]:
                del self._dependents[other]
        for other in dependencies - before:
            self._dependents.setdefault(other, {name}).add(name)
        if dependencies:
            self._dependencies[name] = dependencies

    def dependencies_of(self, name: str) -> Set[str]:
        return self._dependencies.get(name, _NOTHING)

    def dependents_of(self, name: str) -> Set[str]:
        return self._dependents.get(name, _NOTHING)

    def with_dependents(self, names: Iterable[str]) -> list[str]:
        """Return these names, and all that depend on them, directly or not."""
        seen = dict.fromkeys(names)
        found = list(seen)
        for name in found:
            new = [other for other in self.dependents_of(name) if other not in seen]
            seen.update(dict.fromkeys(new))
            found += new
        return found
