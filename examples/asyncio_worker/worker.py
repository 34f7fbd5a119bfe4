"""An asyncio program whose plugins handle its messages and run work of their own.

cd examples/asyncio_worker
hotplug serve worker:main
"""

import asyncio
import itertools

import hotplug


@hotplug.hookpoint
async def handle(message: str) -> str | None: ...


async def main() -> None:
    for number in itertools.count(1):
        await handle(f"message {number}")
        await asyncio.sleep(0.1)
