"""On a `pure` hook point, the serving code answers a call in which the candidate has raised."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hotplug.rollout.meters import faults

Call = Callable[..., Any]


def with_fallback(
    candidate: Call, serving: Call, leave: Callable[[], None], is_async: bool
) -> Call:
    """Return the candidate side's call. `leave` moves the rest of a pinned block to the other side.

    The candidate's meter tells of its errors, which may have been isolated. An error of another
    plugin passes as it always does.
    """

    def plain(*arguments: object) -> Any:
        found: list[object] = []
        earlier = faults.set(found)
        try:
            result = candidate(*arguments)
            if not found:
                return result
        except (Exception, SystemExit):
            if not found:
                raise
        finally:
            faults.reset(earlier)
        leave()
        return serving(*arguments)

    async def awaited(*arguments: object) -> Any:
        found: list[object] = []
        earlier = faults.get()
        faults.set(found)
        try:
            result = await candidate(*arguments)
            if not found:
                return result
        except (Exception, SystemExit):
            if not found:
                raise
        finally:
            if faults.get() is found:  # A coroutine that is collected ends in any context.
                faults.set(earlier)
        leave()
        return await serving(*arguments)

    return awaited if is_async else plain
