"""What the tests of trials share."""

import itertools

import hotplug

from support.common import answering, plugin, wait_until

RAISING = answering("{}['country']")


def trial(host, name="a"):
    return plugin(host, name).trial


def kinds(host, name="a"):
    return [event.kind for event in host.events if event.plugin == name]


def answers(call, count=300):
    """The different outcomes of many calls, as `repr`s."""
    seen = set()
    for _ in range(count):
        try:
            seen.add(repr(call()))
        except Exception as error:
            seen.add(repr(error))
    return seen


def call_until(host, call, kind, name="a"):
    """Make calls until the plugin's latest event is of this kind, and return its status."""
    wait_until(lambda: answers(call, 50) and kinds(host, name)[-1] == kind, 20, lambda: host.events)
    host.sync()
    return plugin(host, name)


def key_for(call, wanted):
    """A key whose pinned calls give this result."""
    for key in itertools.islice(itertools.count(), 1000):
        with hotplug.pinned(key=key):
            if call() == wanted:
                return key
    raise AssertionError(f"no key gives {wanted}")
