"""Collects messages, and writes them out in batches. A reload loses none of them."""

import asyncio

from hotplug import background, hookimpl, keep

EVERY = 0.5


def flush(messages):
    if messages:
        print(f"wrote {', '.join(messages)}", flush=True)
        messages.clear()


waiting = keep("waiting", list, close=flush)


@hookimpl
async def handle(message):
    waiting.append(message)


@background
async def flush_regularly():
    while True:
        await asyncio.sleep(EVERY)
        flush(waiting)
