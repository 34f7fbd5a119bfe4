"""200 cycles of attaching and detaching, beside busy threads and reloads: no crash, hang or leak.

Each instrument gets a process of its own, so that a crash is a result.
"""

import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import hotplug

from harness import plugin_source, report

CYCLES, WARM_UP = 200, 20
MOST_GROWTH = 20
"""MiB. Allocators keep some of what is freed."""


def held():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # what is free but kept by glibc is no leak
    with open("/proc/self/statm") as stream:
        resident = int(stream.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    state = sys.getswitchinterval(), repr(threading.gettrace()), len(os.listdir("/proc/self/fd"))
    return resident, len(gc.get_objects()), state


def cycle(name, folder):
    if name == "torch":
        import torch

        torch.set_num_threads(1)
        ones = torch.ones(32, 32, requires_grad=True)
    plugin, stop = Path(folder, "busy.py"), threading.Event()
    with hotplug.Host(folder) as host:

        @host.hookpoint
        def value(): ...

        def work():
            while not stop.is_set():
                value()
                if name == "torch":
                    (ones @ ones).sum().backward()

        for _ in range(2):
            threading.Thread(target=work).start()
        measured = 0
        for number in range(WARM_UP + CYCLES):
            if number == WARM_UP:
                time.sleep(0.5)  # The last reload may still have the switch interval lowered.
                before = held()
            with host.attach(name) as attachment:
                plugin.write_text(plugin_source(number))
                host.sync()
                time.sleep(0.02)
            measured += number >= WARM_UP and attachment.result.seconds > 0
        stop.set()
        time.sleep(0.5)
        after = held()
        lingering = host.status().plugin("busy").lingering
    growth = after[0] - before[0], after[1] - before[1]
    print(json.dumps([measured, *growth, lingering, before[2] == after[2]]))


def judge(name):
    what, target = f"{CYCLES} attach and detach cycles of {name}", "no crash, hang or leak"
    try:
        done = subprocess.run([sys.executable, __file__, name], capture_output=True, timeout=300)
    except subprocess.TimeoutExpired:
        return report(what, "hung", "", "", target, False)
    if done.returncode:
        sys.stderr.buffer.write(done.stderr[-2000:])
        return report(what, f"ended with {done.returncode}", "", "", target, False)
    measured, memory, objects, lingering, is_same = json.loads(done.stdout)
    figure = f"{memory:+.1f} MiB, {objects:+} objects, {lingering} generations linger"
    met = is_same and memory < MOST_GROWTH and objects < 5 * CYCLES and not lingering
    return report(what, f"{measured} with results", "", figure, target, met)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        with tempfile.TemporaryDirectory() as folder:
            cycle(sys.argv[1], folder)
    else:
        judge("profile")
        judge("torch")
