"""What `status` says of an adopted plugin, above all when the program does not call it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hotplug.base.errors import Problem, closest
from hotplug.extensions.adopt.manager import AdoptedManager
from hotplug.extensions.adopt.plugin import AdoptedPlugin
from hotplug.extensions.adopt.programs import START_HOOKS
from hotplug.hooks.extension import Description
from hotplug.host.state.status import unmatched_in


def describe(
    project: str, hot: AdoptedPlugin | None, managers: Sequence[AdoptedManager]
) -> Description:
    if hot is None:
        return Description()
    if not (known := {name for managed in managers for name in managed.hooks()}):
        why = f"the program has no hooks of the project {project!r} yet"
        return Description(awaiting=dict.fromkeys(sorted(hot.impls), why), uncalled=hot.uncalled())
    missing = unmatched_in(hot.impls, known)
    is_admitted = any(managed.admits(hot) for managed in managers)
    uncalled = [hook for hook in hot.uncalled() if hook in known and is_admitted]
    missed = {hook: calls for hook in uncalled if (calls := (hot.missed or {}).get(hook))}
    warnings = _called_once(project, missed) if is_admitted else _shut_out(hot, managers)
    return Description(
        hooks=list(known.intersection(hot.impls)),
        unmatched=missing,
        suggestions={hook: guess for hook in missing if (guess := closest(hook, known))},
        uncalled=uncalled,
        warnings=list(warnings),
        problem=_too_late(project, hot, missed) if is_admitted else None,
    )


def _too_late(project: str, hot: AdoptedPlugin, missed: dict[str, int]) -> Problem | None:
    """Return a problem if the program is known to have no further use for a part of the plugin."""
    if hooks := [hook for hook in missed if hook in START_HOOKS.get(project, ())]:
        message = (
            f"{project} calls {', '.join(hooks)} only as it sets itself up, which was before this "
            "generation loaded; restart the program for that part of the plugin to take effect"
        )
        return hot.impls[hooks[0]][0].place.problem("restart-needed", message)
    return Problem("restart-needed", hot.unserved, hot.folder) if hot.unserved else None


def _called_once(project: str, missed: dict[str, int]) -> Iterator[str]:
    """In a program that is not known, a single call is the only sign of a start-up hook."""
    hooks = [hook for hook, calls in missed.items() if calls == 1]
    if hooks and project not in START_HOOKS:
        yield (
            f"the program has called {', '.join(hooks)} just once, before this generation loaded; "
            "if it does so only at its start, restart the program"
        )


def _shut_out(hot: AdoptedPlugin, managers: Sequence[AdoptedManager]) -> Iterator[str]:
    if any(managed.manager.is_blocked(hot.name) for managed in managers):
        yield "the program has blocked its name, so nothing calls it; unblock or rename it"
    elif any(managed.has_unregistered(hot) for managed in managers):
        yield (
            "the program has unregistered it, so nothing calls it; "
            f"`hotplug reload {hot.name}` registers it again"
        )
