"""`mount`, and the extension that checks plugins' mounts against each other in every commit."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection

from hotplug.base.errors import Problem
from hotplug.extensions.web import mounts
from hotplug.extensions.web.mounts import Application, Mount
from hotplug.hooks.extension import Description, Extension, IsBorrowed
from hotplug.hooks.model.provider import Provider
from hotplug.hooks.registry import Registry, extensions_in_use
from hotplug.loading import top_level
from hotplug.loading.generation import Generation

_MIDDLEWARE_MODULES = ("hotplug.asgi", "hotplug.wsgi")
_UNSERVED = (
    "nothing in this process serves mounts; wrap the application in hotplug.asgi.Middleware or "
    "hotplug.wsgi.Middleware"
)


def mount(prefix: str, app: Application) -> None:
    """Serve an ASGI or WSGI application under a path, for as long as this plugin is live.

    Call it at the plugin's top level, as in `hotplug.mount("/stats", api)`. The program must wrap
    its own application in `hotplug.asgi.Middleware` or `hotplug.wsgi.Middleware`.
    """
    prefix = mounts.checked_prefix(prefix)
    mounts.interface_of(app)
    top_level.hand_over(mounts.NAME, (prefix, app))
    extensions_in_use.add(MountExtension)


class MountExtension(Extension):
    """The mounts of one host's plugins. `routes.py` has each commit's table of them."""

    name = mounts.NAME

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def collect(self, provider: Provider, plugin: object, is_borrowed: IsBorrowed) -> None:
        assert isinstance(provider, Generation)
        for item in top_level.take(provider, mounts.NAME):
            prefix, app = item.value
            found = Mount(provider, prefix, app, item.place(provider))
            provider.extensions.setdefault(mounts.NAME, []).append(found)

    def conflicts(
        self, joining: Collection[Provider], leaving: Collection[Provider]
    ) -> dict[Provider, Problem]:
        """A plugin that has a prefix keeps it. Between newcomers, the first by name gets it."""
        if not (arriving := [each for each in joining if mounts.NAME in each.extensions]):
            return {}
        held = self._held()
        arriving.sort(key=lambda each: each.label)
        wanted = sorted(mounts.of(arriving), key=lambda m: (m.provider.label, m.hook) not in held)
        taken = mounts.of(set(self._registry.sites.providers).difference(leaving))
        for new in wanted:
            if message := _conflict(new, taken):
                # The rest are judged in the next round, which has this plugin's old mounts.
                return {new.provider: new.place.problem("conflict", message)}
            taken.append(new)
        return {}

    def retry_key(self, provider: Provider) -> Callable[[], object]:
        return self._held if mounts.NAME in provider.extensions else lambda: None

    def answered(self, provider: Provider) -> set[str]:
        return {each.hook for each in mounts.of([provider])}

    def describe(self, provider: Provider) -> Description:
        prefixes = sorted(self.answered(provider))
        is_served = any(name in sys.modules for name in _MIDDLEWARE_MODULES)
        awaiting = {} if is_served else dict.fromkeys(prefixes, _UNSERVED)
        return Description(mounts=prefixes, awaiting=awaiting)

    def _held(self) -> set[tuple[str, str]]:
        live = mounts.of(self._registry.sites.providers)
        return {(each.provider.label, each.hook) for each in live}


def _conflict(new: Mount, taken: list[Mount]) -> str | None:
    if new.hook == "/":
        return 'a mount at / would hide the whole application; choose a prefix such as "/stats"'
    for other in taken:
        if other.provider is new.provider:
            if other.hook == new.hook:
                return f"{new.hook} is mounted twice; remove one, or choose another prefix"
        elif _is_under(new.hook, other.hook) or _is_under(other.hook, new.hook):
            owner = f"which the plugin {other.provider.label} has mounted"
            return f"{new.hook} overlaps {other.hook}, {owner}; choose another prefix"
    return None


def _is_under(path: str, prefix: str) -> bool:
    return f"{path}/".startswith(f"{prefix}/")
