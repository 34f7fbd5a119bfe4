"""Greets once a second. `make demo` serves it with the plugins in `plugins/`."""

import time

import hotplug


@hotplug.hookpoint
def greet(name: str) -> str | None: ...


def main() -> None:
    try:
        while True:
            print(greet("world"), flush=True)
            time.sleep(1)
    except KeyboardInterrupt:
        return
