"""`profile --mode tasks` beside pyinstrument: how true its shares are, and what it costs."""

import asyncio
import contextlib
import random
import statistics
import tempfile
import time

import pyinstrument
import uvloop

import hotplug

from harness import report

SECONDS = 10
MANY = 10_000
RANDOM = random.Random(1)


async def timed(times, index, awaitable):
    began = time.perf_counter()
    await awaitable
    times[index] += time.perf_counter() - began


def pause(seconds):
    return seconds * RANDOM.uniform(0.5, 1.5)


async def first_part(times):
    await timed(times, 0, asyncio.sleep(pause(0.03)))


async def second_part(times):
    await timed(times, 1, asyncio.sleep(pause(0.01)))


async def through_gather(times):
    await asyncio.gather(first_part(times), second_part(times))


async def through_task_group(times):
    async with asyncio.TaskGroup() as group:
        group.create_task(first_part(times))
        group.create_task(second_part(times))


async def through_wait_for(times):
    await asyncio.wait_for(first_part(times), 60)
    await asyncio.wait_for(second_part(times), 60)


async def through_to_thread(times):
    await first_part(times)
    await timed(times, 1, asyncio.to_thread(time.sleep, pause(0.02)))


async def handle_for(seconds, handler, times):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        await handler(times)


def peer_time(frame, function):
    if frame.function == function:
        return frame.time
    return sum(peer_time(child, function) for child in frame.children)


async def with_pyinstrument(handler):
    with pyinstrument.Profiler(async_mode="enabled") as profiler:
        await handle_for(SECONDS / 5, handler, [0.0, 0.0])
    root = profiler.last_session.root_frame()
    return peer_time(root, "first_part") / root.time


def accuracy(host, library, handler):
    times = [0.0, 0.0]
    with host.attach("profile", mode="tasks", duration=2 * SECONDS) as attachment:
        library.run(handle_for(SECONDS, handler, times))
    stacks = [({f.function for f in frames}, s) for _, frames, s in attachment.result.stacks()]
    found = sum(s for names, s in stacks if {"first_part", "timed", handler.__name__} <= names)
    # Both sides leave out the time between the parts, which grows when the machine is busy.
    share, truth = found / sum(s for names, s in stacks if "timed" in names), times[0] / sum(times)
    points = abs(share - truth) * 100
    what = f"await share {handler.__name__.replace('_', ' ', 1)}, {library.__name__}"
    peer = f"pyinstrument {library.run(with_pyinstrument(handler)):.0%}"
    report(
        what, f"{share:.1%} for {truth:.1%}", peer, f"{points:.1f} points", "3 points", points <= 3
    )


async def cpu_for_steps(profiler):
    """Return the loop's CPU time for a fixed job, and the share of a CPU that others took."""

    async def worker():
        for _ in range(20):
            await asyncio.sleep(0)

    with profiler():
        own, whole, began = time.thread_time(), time.process_time(), time.perf_counter()
        await asyncio.gather(*(worker() for _ in range(MANY)))
        own = time.thread_time() - own
        return own, (time.process_time() - whole - own) / (time.perf_counter() - began)


def cost(host, library):
    """The sampler holds the GIL for nearly all of its CPU time, so that is what the loop loses."""
    profilers = [
        contextlib.nullcontext,
        lambda: host.attach("profile", mode="tasks"),
        lambda: pyinstrument.Profiler(async_mode="enabled"),
    ]
    rounds = [[library.run(cpu_for_steps(each)) for each in profilers] for _ in range(3)]
    share = statistics.median(others for _, (_, others), _ in rounds)
    slowdown = statistics.median(peer[0] / plain[0] - 1 for plain, _, peer in rounds)
    what = f"cost with {MANY:,} busy tasks, {library.__name__}"
    report(what, f"{share:.1%}", f"pyinstrument {slowdown:.0%}", f"{share:.1%}", "5%", share < 0.05)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, hotplug.Host(folder) as host:
        for library in (asyncio, uvloop):
            for handler in (
                through_gather,
                through_task_group,
                through_wait_for,
                through_to_thread,
            ):
                accuracy(host, library, handler)
            cost(host, library)
