"""Shows a rejection: it serves orders, saves a plugin that has a bug, and goes on serving.

`make demo-trial` runs it. The plugins folder is a temporary one.
"""

import contextlib
import logging
import random
import tempfile
import time
from pathlib import Path

import hotplug

FRAUD = """\
from hotplug import hookimpl


@hookimpl
def check(order):
    return order["amount"] > 900
"""
EDITED = FRAUD.replace("900", '900 or order["country"] == "XX"')


@hotplug.hookpoint(firstresult=True, pure=True, errors="raise")
def check(order: dict[str, object]) -> bool | None: ...


def serve(orders: int) -> None:
    failed = 0
    for _ in range(orders):
        order: dict[str, object] = {"amount": random.randrange(900)}
        if random.random() < 0.7:  # The edit forgets that an order may have no country.
            order["country"] = "NL"
        try:
            check(order)
        except KeyError:
            failed += 1
        time.sleep(0.001)
    print(f"{failed} of {orders} orders failed", flush=True)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    Path("plugins").mkdir()
    (plugin := Path("plugins/fraud.py")).write_text(FRAUD)
    with hotplug.start(canary=0.1) as host:
        plugin.write_text(EDITED)
        host.sync()
        serve(1500)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
