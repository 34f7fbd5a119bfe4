"""hotplug: a hot-reload plugin host for live Python programs. Importing it starts nothing.

PYTEST_DONT_REWRITE: without this word, pytest warns that hotplug, which has a pytest plugin, was
imported before it. That is always so under `hotplug serve pytest`, and warnings may be errors.
"""

from typing import TYPE_CHECKING

from hotplug.base import version as _version
from hotplug.base.errors import HotplugError, Problem, UsageError

if TYPE_CHECKING:
    from hotplug import asgi as asgi
    from hotplug import wsgi as wsgi
    from hotplug.api.default import start
    from hotplug.api.host import Host
    from hotplug.configuration.config import config
    from hotplug.configuration.data_files import read_bytes, read_text
    from hotplug.configuration.secret import Secret
    from hotplug.extensions.around.decorator import around
    from hotplug.extensions.web.extension import mount
    from hotplug.hooks.declare import hookpoint
    from hotplug.hooks.dispatch.pinning import pinned
    from hotplug.hooks.implements import implements
    from hotplug.hooks.model.impls import hookimpl
    from hotplug.host.events import Event
    from hotplug.host.state.status import HostStatus, PluginStatus
    from hotplug.instruments.attachment import Attachment
    from hotplug.instruments.interface import Instrument, Session
    from hotplug.instruments.profile.model import Frame, Profile
    from hotplug.instruments.stack.spans import span
    from hotplug.loading.plugin_api import background, keep, on_unload, while_live
    from hotplug.loading.top_level import register
    from hotplug.rescue.retry import retry_on_save
    from hotplug.tuning.recorder import Recorder
    from hotplug.tuning.variants import variants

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
    "Secret",
    "Session",
    "UsageError",
    "around",
    "background",
    "config",
    "hookimpl",
    "hookpoint",
    "implements",
    "keep",
    "mount",
    "on_unload",
    "pinned",
    "read_bytes",
    "read_text",
    "register",
    "retry_on_save",
    "span",
    "start",
    "variants",
    "while_live",
]

_IMPORTED_ON_USE = {
    "Event": "host.events",
    "Host": "api.host",
    "HostStatus": "host.state.status",
    "PluginStatus": "host.state.status",
    "Attachment": "instruments.attachment",
    "Instrument": "instruments.interface",
    "Session": "instruments.interface",
    "Frame": "instruments.profile.model",
    "Profile": "instruments.profile.model",
    "Recorder": "tuning.recorder",
    "Secret": "configuration.secret",
    "config": "configuration.config",
    "read_bytes": "configuration.data_files",
    "read_text": "configuration.data_files",
    "around": "extensions.around.decorator",
    "hookimpl": "hooks.model.impls",
    "hookpoint": "hooks.declare",
    "implements": "hooks.implements",
    "mount": "extensions.web.extension",
    "register": "loading.top_level",
    "pinned": "hooks.dispatch.pinning",
    "retry_on_save": "rescue.retry",
    "span": "instruments.stack.spans",
    "variants": "tuning.variants",
    "background": "loading.plugin_api",
    "keep": "loading.plugin_api",
    "on_unload": "loading.plugin_api",
    "start": "api.default",
    "while_live": "loading.plugin_api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("asgi", "wsgi"):
            return __import__(f"hotplug.{name}", fromlist=["Middleware"])
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module 'hotplug' has no attribute {name!r}")
        module = __import__(f"hotplug.{_IMPORTED_ON_USE[name]}", fromlist=[name])
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
