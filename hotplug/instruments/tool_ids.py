"""Takes one of the few ids that `sys.monitoring` has for tools, on Python 3.12 and later."""

from __future__ import annotations

import sys
from typing import Any

from hotplug.base.errors import HotplugError

_IDS = (4, 3, 2)
"""Python reserves the first two for nobody. The last is for profilers, and cProfile needs it."""


def take_tool_id(name: str) -> int:
    """Return an id that is now ours. Give it back with `sys.monitoring.free_tool_id`."""
    monitoring: Any = vars(sys)["monitoring"]
    for tool in _IDS:
        try:
            monitoring.use_tool_id(tool, name)
        except ValueError:
            continue
        return tool
    holders = ", ".join(repr(monitoring.get_tool(tool)) for tool in _IDS)
    raise HotplugError(f"sys.monitoring has no free tool id ({holders}); end one of those first")
