"""Finds what a test has loaded to no effect, so that it may pass for the wrong reason."""

from __future__ import annotations

from collections.abc import Iterator

from hotplug.base.errors import did_you_mean
from hotplug.testing.temporary_host import TemporaryHost


def warnings_of(host: TemporaryHost, configured: set[str]) -> Iterator[str]:
    """An implementation with no close name is left out: its hook point may not be imported."""
    plugins = host.status().plugins if host.is_running else []
    for plugin in plugins:
        for name in plugin.unmatched:
            if why := plugin.awaiting.get(name):
                yield f"{plugin.name}: {name}: {why}"
            elif guess := plugin.suggestions.get(name):
                yield f"{plugin.name}: no hook point is named {name!r}; did you mean {guess!r}?"
    names = [plugin.name for plugin in plugins]
    for name in sorted(configured.difference(names)):
        if not name.startswith("_") and (advice := did_you_mean(name, names)):
            yield f"the test configures {name!r}, and no plugin has that name{advice}"
