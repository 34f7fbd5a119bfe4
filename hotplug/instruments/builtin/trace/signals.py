"""A signal handler can run in the middle of the tracer. What it raises belongs to the program."""

from __future__ import annotations

import signal

from hotplug.instruments.builtin.trace.targets import functions_in
from hotplug.patching.layers import original_code


def came_from_handler(error: BaseException) -> bool:
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    codes = {id(original_code(each)) for handler in handlers for each in functions_in(handler)}
    entry = error.__traceback__
    while entry is not None and id(entry.tb_frame.f_code) not in codes:
        entry = entry.tb_next
    return entry is not None
