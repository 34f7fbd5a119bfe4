import time

import hotplug

steps = []


@hotplug.hookpoint
def greet(name: str) -> str | None:
    """Greets somebody."""


@hotplug.hookpoint(firstresult=True, workload=lambda number: ("odd", number % 2))
def double(number):
    time.sleep(0.005)
    return number * 2


def main():
    print("ready")
    while True:
        greet("you")
        double(1)
        steps.clear()
        time.sleep(0.01)
