"""Pins that lapse, for blocks whose length the program does not control, such as a download.

A host lets go of its part of such a pin after `drain_timeout`, and the block's later calls use the
latest commit. It also does so just before it gives up waiting for a retired generation. A pin that
holds that generation began before it retired, so no such pin outlasts the generation's clean-ups.
"""

from __future__ import annotations

from time import monotonic

from hotplug.hooks.dispatch.pinning import Pin, Pinnable

open_pins: dict[int, tuple[Pin, float]] = {}
"""These pins can lapse. They are by `id`, each with a time from before it read its commits."""


def end(pin: Pin) -> None:
    """Empty a pin, so that the tasks and threads which still share it let go too."""
    open_pins.pop(id(pin), None)
    pin.clear()


def lapse(registry: Pinnable, after: float) -> None:
    """Take a registry out of the pins that are at least `after` seconds old. Any thread may."""
    limit = monotonic() - after
    for pin, began in open_pins.copy().values():
        if began <= limit:
            pin.pop(registry, None)
