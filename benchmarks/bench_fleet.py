"""`status` and `rollback` on many simulated machines, each 50 ms away.

The command is the real one, and starts an `ssh` for each machine. That is a script which connects
to this process. Here each machine takes as long to log in to as a real one would, and then answers
every frame one round trip later, with what a real host has answered.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from bench_status import HOTPLUG, PLUGINS, PROCESSES, serving

from hotplug.control import client, protocol
from hotplug.fleet import frames
from hotplug.fleet.frames import FrameKind, RelayFrame

from harness import duration, plugin_source, report

MACHINES, ROUND_TRIP, ROUNDS = 200, 0.05, 3
LOGIN = 7 * ROUND_TRIP + 0.1
"""ssh takes about seven round trips to run a command, and the relay has to start."""
SSH = """#!/bin/bash
exec 3<>/dev/tcp/127.0.0.1/{port}
cat <&3 2>/dev/null &
cat >&3
kill $!
"""


class Simulator:
    """Plays all the machines, and counts the connections."""

    def __init__(self, answers: dict[str, bytes]) -> None:
        self.answers = answers
        self.open = self.most_open = self.total = 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.open, self.total = self.open + 1, self.total + 1
        self.most_open = max(self.most_open, self.open)
        process = {"name": "app:main", "program": "p", "cwd": "/srv", "started": 0}
        own = [{"pid": n + 1, "socket": f"{self.total}-{n}"} | process for n in range(PROCESSES)]
        listing = RelayFrame(FrameKind.LIST, data=protocol.encode({"processes": own}))
        await asyncio.sleep(LOGIN)
        writer.write(b"\n%s%d\n%s" % (frames.GREETING, frames.VERSION, listing.encode()))
        buffer, later = bytearray(), asyncio.get_running_loop().call_later
        while data := await reader.read(1 << 16):
            buffer += data
            for frame in frames.take_frames(buffer):
                if frame.kind is FrameKind.LIST:
                    later(ROUND_TRIP, writer.write, listing.encode())
                elif frame.kind is FrameKind.DATA:
                    answer = self.answers[protocol.read_request(frame.data)[0]]
                    later(ROUND_TRIP, writer.write, frame._replace(data=answer).encode())
        self.open -= 1
        writer.close()


def real_answers(folder: Path) -> dict[str, bytes]:
    with serving(folder, 1, PLUGINS):
        (folder / "plugins/p0.py").write_text(plugin_source("changed"))
        program, answers = client.choose(None), {}
        for op in ("reload", "status", "trials", "rollback"):
            [result] = client.ask(program, op, {"name": "p0"}).results.values()
            answers[op] = protocol.encode({"done": result})
    return answers


def measure(words: list[str], machines: int) -> tuple[float, int]:
    """Return the seconds, and the command's peak memory in KiB."""
    on = f"--on=ssh:{','.join(f'web{number}' for number in range(machines))}"
    began = time.perf_counter()
    with subprocess.Popen([*HOTPLUG, *words, on], stdout=subprocess.PIPE, text=True) as command:
        assert command.stdout and f"{machines} machines" in command.stdout.read()
        _, status, usage = os.wait4(command.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss


def compare(simulator: Simulator, words: list[str]) -> None:
    simulator.most_open = 0
    seconds, memory = min(measure(words, MACHINES) for _ in range(ROUNDS))
    more_seconds, more_memory = measure(words, 4 * MACHINES)
    what = f"`hotplug {words[0]}`"
    connections = f"{simulator.most_open} connections at most"
    report(f"{what}, {MACHINES} machines", duration(seconds), "", connections, "5 s", seconds < 5)
    growth = more_seconds / seconds, more_memory / memory
    report(
        f"{what}, {4 * MACHINES} machines",
        f"{duration(more_seconds)}, {more_memory >> 10} MiB",
        f"{MACHINES} machines: {duration(seconds)}, {memory >> 10} MiB",
        "time {:.1f} times, memory {:.1f} times".format(*growth),
        "4 times",
        max(growth) <= 4,
    )


def main() -> None:
    if sys.platform != "linux":
        raise SystemExit("this benchmark needs Linux")
    with tempfile.TemporaryDirectory() as name:
        folder, loop = Path(name), asyncio.new_event_loop()
        os.environ["HOTPLUG_RUNTIME_DIR"] = str(folder / "run")
        simulator = Simulator(real_answers(folder / "real"))
        server = loop.run_until_complete(asyncio.start_server(simulator.serve, "127.0.0.1", 0))
        threading.Thread(target=loop.run_forever, daemon=True).start()
        (folder / "ssh").write_text(SSH.format(port=server.sockets[0].getsockname()[1]))
        (folder / "ssh").chmod(0o755)
        os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
        compare(simulator, ["status"])
        compare(simulator, ["rollback", "p0"])


if __name__ == "__main__":
    main()
