"""An instrument of your own. Drop this file into any program's plugins folder, and run:

hotplug profile --using gc -d 5 --set slower_than=0.5
"""

import gc
import time

import hotplug


class Pauses(hotplug.Instrument):
    """Reports each garbage collection that takes more than `slower_than` milliseconds."""

    count = 1000

    def __init__(self, slower_than=1.0):
        if not isinstance(slower_than, int | float):
            raise hotplug.UsageError(f"slower_than is in milliseconds, not {slower_than!r}")
        self.slower_than = slower_than
        self.began = None
        self.collections, self.milliseconds = 0, 0.0

    def start(self, session):
        self.session = session
        self.callback = session.guard(self.on_collection)  # it runs on the program's threads
        gc.callbacks.append(self.callback)

    def on_collection(self, phase, details):
        if phase == "start":
            self.began = time.perf_counter()
        elif self.began is not None:
            pause = (time.perf_counter() - self.began) * 1000
            self.collections += 1
            self.milliseconds += pause
            if pause > self.slower_than:
                self.session.emit(f"{pause:.1f} ms to free {details['collected']} objects")

    def stop(self):
        gc.callbacks.remove(self.callback)

    def result(self):
        return {"collections": self.collections, "milliseconds": round(self.milliseconds, 1)}


@hotplug.hookimpl
def hotplug_instruments():
    return {"gc": Pauses}
