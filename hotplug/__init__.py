"""hotplug: a hot-reload plugin host for live Python programs. Importing it starts nothing."""

from typing import TYPE_CHECKING

from hotplug.base import version as _version
from hotplug.base.problems import HotplugError, Problem, UsageError

if TYPE_CHECKING:
    from hotplug.api.default import start
    from hotplug.api.host import Host
    from hotplug.hooks.declare import hookpoint
    from hotplug.hooks.impls import hookimpl
    from hotplug.hooks.pinning import pinned
    from hotplug.hooks.variants import variants
    from hotplug.hooks.wrapping.around import around
    from hotplug.host.announcer import Event
    from hotplug.host.status import HostStatus, PluginStatus
    from hotplug.instruments.attaching import Attachment
    from hotplug.instruments.interface import Instrument, Session
    from hotplug.instruments.profiles import Frame, Profile
    from hotplug.instruments.spans import span
    from hotplug.loading.api import background, keep, on_unload, while_live
    from hotplug.tuning.recorder import Recorder

__version__ = _version.VERSION
__all__ = [
    "Attachment",
    "Event",
    "Frame",
    "Host",
    "HostStatus",
    "HotplugError",
    "Instrument",
    "PluginStatus",
    "Problem",
    "Profile",
    "Recorder",
    "Session",
    "UsageError",
    "around",
    "background",
    "hookimpl",
    "hookpoint",
    "keep",
    "on_unload",
    "pinned",
    "span",
    "start",
    "variants",
    "while_live",
]

_IMPORTED_ON_USE = {
    "Event": "host.announcer",
    "Host": "api.host",
    "HostStatus": "host.status",
    "PluginStatus": "host.status",
    "Attachment": "instruments.attaching",
    "Instrument": "instruments.interface",
    "Session": "instruments.interface",
    "Frame": "instruments.profiles",
    "Profile": "instruments.profiles",
    "Recorder": "tuning.recorder",
    "around": "hooks.wrapping.around",
    "hookimpl": "hooks.impls",
    "hookpoint": "hooks.declare",
    "pinned": "hooks.pinning",
    "span": "instruments.spans",
    "variants": "hooks.variants",
    "background": "loading.api",
    "keep": "loading.api",
    "on_unload": "loading.api",
    "start": "api.default",
    "while_live": "loading.api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module 'hotplug' has no attribute {name!r}")
        module = __import__(f"hotplug.{_IMPORTED_ON_USE[name]}", fromlist=[name])
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
