"""Which plugins need which, going by the source that one reload loads."""

from __future__ import annotations

from collections.abc import Mapping

from hotplug.base.errors import LoadError
from hotplug.host.state.host_state import HostState
from hotplug.loading.requirements.metadata import NO_NEEDS, Needs, read_needs
from hotplug.sources.unit import SourceFile, Unit, package_unit


class NeedsGraph:
    """Reads each plugin's PEP 723 block once, and follows the `needs` in those."""

    def __init__(self, state: HostState, units: Mapping[str, Unit]) -> None:
        self.units, self._state = units, state
        self._read: dict[str, Needs] = {}
        self._visited: set[str] = set()
        self._unclaimed: list[str] = []
        """These are the visited plugins that `take_load_order` has not returned yet."""
        self._has_cycle = False

    def needs_of(self, name: str) -> Needs:
        """Return a unit's needs. Raises `LoadError` if its block is malformed."""
        if name not in self._read:
            unit = self.units[name]
            file = _entry_file(unit.entry, self.units) if unit.entry else unit.files.get("")
            has_block = file and not (unit.module or unit.is_resource)
            self._read[name] = read_needs(file) if file and has_block else NO_NEEDS
        return self._read[name]

    def with_data(self, unit: Unit) -> list[Needs]:
        """Return the blocks whose `data` reloads a unit. An entry point's reloads its package."""
        if not unit.module:
            return [] if unit.entry else [self.needs_of(unit.name)]
        entries = (each for each in self.units.values() if each.entry)
        return [self.needs_of(each.name) for each in entries if each.sha256 == unit.sha256]

    def cycle_through(self, start: str) -> list[str] | None:
        """Return a chain of needs that leads from a plugin back to it, if there is one."""
        self._visit(start)
        if not self._has_cycle:
            return None
        paths, seen = [[start]], {start}
        for path in paths:
            if start in (following := self._needed_by(path[-1])):
                return [*path, start]
            paths += [[*path, name] for name in following if name not in seen]
            seen.update(following)
        return None

    def take_load_order(self) -> list[str]:
        """Return the plugins that `cycle_through` has newly met, each after those that it needs.

        Loading them in this order keeps a long chain of needs from recursing.
        """
        order, self._unclaimed = self._unclaimed, []
        return order

    def _visit(self, start: str) -> None:
        stack, on_path = [(start, False)], set[str]()
        while stack:
            name, is_finished = stack.pop()
            if is_finished:
                on_path.remove(name)
                self._unclaimed.append(name)
            elif name in on_path:
                self._has_cycle = True
            elif name not in self._visited:
                self._visited.add(name)
                on_path.add(name)
                stack.append((name, True))
                stack += [(other, False) for other in reversed(self._needed_by(name))]

    def _needed_by(self, name: str) -> tuple[str, ...]:
        live = self._state.live(name)
        if live and live.unit is self.units.get(name) and not live.unit.entry:
            return live.needs.plugins
        try:
            return self.needs_of(name).plugins
        except (KeyError, LoadError):
            return ()


def _entry_file(entry: str, units: Mapping[str, Unit]) -> SourceFile | None:
    module = root = entry.partition(":")[0]
    while root and package_unit(root) not in units:
        root = root.rpartition(".")[0]
    return units[package_unit(root)].files.get(module.removeprefix(root)) if root else None
