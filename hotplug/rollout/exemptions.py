"""Decides which changes go live at once although trials are on. It runs under the state's lock."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from hotplug.hooks.model.provider import GenerationState
from hotplug.host.state.candidates import Candidate
from hotplug.host.state.host_state import HostState, digests_of, source_of
from hotplug.loading.generation import Generation


class Exemptions:
    """The rules, with what they must remember."""

    def __init__(self, state: HostState, has_peers: Callable[[], bool]) -> None:
        self.at_start: Mapping[str, str] = {}
        """These are the digests of the first load. A plugin that had to wait is still in it."""
        self._state, self._has_peers = state, has_peers
        self._approved: list[Mapping[str, str]] = []

    def approve(self, digests: Mapping[str, str]) -> None:
        """Let this source go live with no trial, for as long as it is the one that is wanted."""
        self._approved = [*(each for each in self._approved if each != digests), digests]

    def is_approved(self, digests: Mapping[str, str]) -> bool:
        wanted = {name: unit.sha256 for name in digests if (unit := self._state.units.get(name))}
        return wanted == digests and any(digests.items() <= it.items() for it in self._approved)

    def needs_trial(self, candidate: Candidate) -> bool:
        """Whether a change is new code that nothing vouches for, and that can wait."""
        self._approved = list(filter(self.is_approved, self._approved))
        if self.is_approved(candidate.digests):
            return False
        changed = [plugin for plugin in candidate.plugins if self._is_changed(plugin)]
        return not any(map(self._cannot_wait, changed)) and any(map(self._is_untried, changed))

    def is_reachable(self, candidate: Candidate) -> bool:
        """Whether a call could run any of a candidate's code."""
        registry, is_shadow = self._state.registry, bool(self._state.settings.shadow)
        specs = registry.specs_after(candidate.joining, candidate.leaving)
        is_undeclared = False
        for plugin in candidate.plugins:
            others = (extension.answered(plugin) for extension in registry.extensions.values())
            if not is_shadow and any(others):
                return True
            is_undeclared |= not is_shadow and bool(registry.extension_impls(plugin))
            for hook, impls in plugin.impls.items():
                if (spec := specs.get(hook)) is None:
                    is_undeclared = True
                elif spec.historic or (is_shadow and not spec.pure) or hook.startswith("hotplug_"):
                    continue
                elif spec.workload is None or any(impl.wraps for impl in impls):
                    return True  # A new strategy, though, gets no call until it has won a race.
        # A server's first process may never import the app, and its workers start from its plugins.
        # Likewise, a program that has only just started its host may be about to declare them.
        postponed = self._state.candidates.postponed.items() & candidate.digests.items()
        return is_undeclared and (bool(postponed) or self._has_peers())

    def _is_changed(self, plugin: Generation) -> bool:
        """A plugin that is loaded again for a secret, an `enable` or a new name has not changed."""
        state, now = self._state, digests_of(source_of(plugin))
        name = state.former.get(plugin.name, plugin.name)
        record = state.records.get(name)
        now[name] = now.pop(plugin.name)
        return not (record and record.good and record.good[-1].digests == now)

    def _cannot_wait(self, plugin: Generation) -> bool:
        """Whether it is a rollback, or the first answer to a required hook point."""
        unanswered = self._state.registry.unanswered_required()
        impls = (impl for hook in unanswered for impl in plugin.impls.get(hook, ()))
        is_first_answer = any(not impl.wraps for impl in impls)
        return is_first_answer or self._state.overrides.has_earlier_source(plugin.name)

    def _is_untried(self, plugin: Generation) -> bool:
        """It is not if it was promoted, mends a failed plugin, or has been there from the start."""
        record = self._state.records[plugin.name]
        if plugin.state is GenerationState.CANDIDATE:
            return False
        if record.serving or record.failure is None:
            return True
        if any(each.plugin == plugin.name for each in self._state.overrides.rejections):
            return True
        if record.failure.problem.reason == "requirement":
            return self.at_start.get(plugin.name) != plugin.unit.sha256
        return record.failure.problem.reason == "rejected"
