"""The operations behind `reload --batch`: what serves, release what is on disk, and take it back.

Each is one request for all plugins, so a command that dies leaves a whole version serving.
"""

from __future__ import annotations

from typing import Any

from hotplug.base.errors import HotplugError, UsageError
from hotplug.control.server.host_ops import run_command
from hotplug.control.server.request import Request
from hotplug.host import operations
from hotplug.host.engine import Engine, Service
from hotplug.host.state.history import GoodSource
from hotplug.host.state.overrides import Rollback


class TakenBack(Service):
    """A service that tells the overrides of a failed release from those that an operator gave."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.standing: dict[str, str] = {}
        """These are as `Overrides.standing` gives them."""
        self.last_seen: dict[str, GoodSource] = {}
        """This is what `serving` last found. A plugin's history goes when its file is deleted."""

    def names(self) -> list[str]:
        now = self._engine.state.overrides.standing()
        return sorted(name for name, was in self.standing.items() if now.get(name) == was)


def serving(engine: Engine, request: Request) -> dict[str, Any]:
    engine.sync(scans=False)  # A command that has died may have left a load under way.
    engine.service(TakenBack).last_seen |= _serving(engine)
    return {
        "watches": engine.settings.watch,
        "sources": _sources(engine),
        "on_trial": _on_trial(engine),
        "taken_back": engine.service(TakenBack).names(),
    }


def release(engine: Engine, request: Request) -> object:
    """Do as `reload` does, and in the same commit end the overrides of the plugins in `resume`."""
    resumed, state = list(map(str, request.get("resume", list, []))), engine.state

    def release_here(engine: Engine, name: str | None) -> bool:
        if resumed:
            with operations.exclusive(engine), state.lock:
                names: set[str] = set()
                for each in resumed:
                    names |= state.overrides.set_rollback(each, None)
                    names |= state.overrides.set_disabled(each, False)
                changed = state.reconsider(names)
            engine.sync(changed)
        engine.service(TakenBack).standing = {}
        return operations.reload(engine, name)

    return run_command(
        engine, request, release_here, request.get("name", str, None), is_reload=True
    )


def take_back(engine: Engine, request: Request) -> object:
    """Serve these sources again, which `serving` gave, and disable the plugins added since."""
    wanted = request.get("sources", dict)
    if not all(isinstance(digest, str) for digest in wanted.values()):
        raise UsageError("the request's 'sources' must have a digest for each plugin")
    return run_command(engine, request, _take_back, wanted)


def _take_back(engine: Engine, wanted: dict[str, str]) -> bool:
    state = engine.state
    engine.sync(scans=False)
    with operations.exclusive(engine):
        now, on_trial = _sources(engine), _on_trial(engine)
        changed = {name for name in now | wanted if now.get(name) != wanted.get(name)} | {*on_trial}
        rollbacks = {name: _rollback(engine, name, wanted[name]) for name in changed & {*wanted}}
        with state.lock:
            names: set[str] = set()
            for name in changed:
                if name in rollbacks:
                    names |= state.overrides.set_rollback(name, rollbacks[name])
                elif name not in engine.settings.require:
                    names |= state.overrides.set_disabled(name, True)
            engine.runtime.queue.add(state.reconsider(names))
        engine.sync(scans=False)
        standing = state.overrides.standing()
        engine.service(TakenBack).standing |= {n: standing[n] for n in changed if n in standing}
    return _sources(engine) == wanted


def _rollback(engine: Engine, name: str, digest: str) -> Rollback:
    state, last_seen = engine.state, engine.service(TakenBack).last_seen.get(name)
    with state.lock:
        history = state.records[name].good if name in state.records else []
        source = next((it for it in [*history, last_seen] if it and it.sha256 == digest), None)
        if source is None:
            raise HotplugError(f"{name}'s earlier source is not in this process's history")
        over = {unit: state.disk.get(unit) for unit in source.digests}
    rollback = Rollback(state.units_of(name, source), over)
    engine.catalog.check_again(rollback.units.values())
    return rollback


def _sources(engine: Engine) -> dict[str, str]:
    """Return the digest that `history` shows for each plugin that serves."""
    return {name: source.sha256 for name, source in _serving(engine).items()}


def _serving(engine: Engine) -> dict[str, GoodSource]:
    with engine.state.lock:
        records = engine.state.records.items()
        return {name: it.good[-1] for name, it in records if it.serving and it.good}


def _on_trial(engine: Engine) -> list[str]:
    state = engine.state
    with state.lock:
        records = state.records.items()
        return [name for name, it in records if it.is_plugin and state.candidates.of(name)]
