"""`hookpoint(concurrent=True)`: runs implementations as tasks, and takes results in order."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from hotplug.concurrency.event_loop import running_loop

Run = Callable[..., Awaitable[list[Any]]]
"""Calls one implementation, and returns a list with its result unless that is `None`."""
_Outcome = tuple[list[Any], BaseException | None]


async def gather(runs: Sequence[Run], firstresult: bool, *arguments: object) -> list[Any]:
    """Return the results, or raise the error, that calling one after another would have.

    The implementations that are still running by then are cancelled, and waited for. They must not
    outlive the call, because only the call keeps their generations from cleaning up.
    """
    if running_loop() is None:
        raise RuntimeError("a hook point with concurrent=True needs asyncio's event loop")
    tasks = [asyncio.create_task(_outcome(run, arguments)) for run in runs]
    results = []
    try:
        for task in tasks:
            found, error = await task
            if error is not None:
                raise error
            results += found
            if firstresult and results:
                break
        return results
    finally:
        if cancelled := [task for task in tasks if task.cancel()]:
            await asyncio.wait(cancelled)


async def _outcome(run: Run, arguments: tuple[object, ...]) -> _Outcome:
    """Carry an error out as a value: a `SystemExit` in a task would stop the program's loop."""
    try:
        return await run(*arguments), None
    except (Exception, SystemExit) as error:
        return [], error
