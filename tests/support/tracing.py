"""What the tests of `trace`, `top`, `stacks` and `memory` share."""

import gc
import importlib.util
import sys
import tracemalloc

from support.common import write

SHOP = """
import asyncio, functools, time
import hotplug

def price(item):
    return item * 2

def total(items, rate=1, *rest, tax=0, **more):
    subtotal = 0
    for item in items:
        subtotal += price(item)
    return subtotal * rate

def checkout():
    return total([1, 2, 3])

def nap(seconds):
    time.sleep(seconds)

def fail(key):
    return {}[key]

def survive():
    try:
        fail("eur")
    except KeyError:
        return price(1)

def echo(value):
    return value

def down(n):
    return n and down(n - 1)

def numbers():
    try:
        got = yield price(1)
        yield got
    except ValueError:
        yield "caught"
    return "end"

async def fetch(name, gate):
    await gate.wait()
    return price(name) if name == "a" else echo(name)

async def stream():
    got = yield price(1)
    await asyncio.sleep(0)
    yield got

def make(step):
    def add(n):
        return n + step
    return add

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

def careless(function):
    def wrapper():
        return function()
    return wrapper

@logged
def first(): return 1

@logged
def second(): return 2

@careless
def third(): return 3

@functools.lru_cache
def cached(n): return n

def spanned():
    with hotplug.span("outer"):
        price(1)
        with hotplug.span("inner"):
            echo(1)
    echo(2)

class Cart:
    def __init__(self): self.items = [1]
    def add(self): return self.size + self[0]
    def __getitem__(self, index): return self.items[index]
    @property
    def size(self): return len(self.items)
    @classmethod
    def empty(cls): return cls()
    @staticmethod
    def unit(): return 1
"""


def make_module(name, source, folder, monkeypatch):
    """A module of the program, imported from a real file for the length of a test."""
    spec = importlib.util.spec_from_file_location(name, write(folder / f"{name}.py", source))
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


def traced(host, target, action, **options):
    """The calls of `target` that `action` makes."""
    with host.attach("trace", target=target, **options) as trace:
        action()
    return list(trace)


def tree(node):
    """Names only, and no C functions: whether those are shown depends on their time."""
    return [(each["function"], tree(each)) for each in node["calls"] if each["kind"] != "c"]


def interpreter_settings(*codes):
    """All that an instrument might change, including the events on these code objects."""
    found = [sys.getprofile(), sys.gettrace(), sys.getswitchinterval()]
    found += [tracemalloc.is_tracing(), gc.isenabled()]
    if sys.version_info >= (3, 12):
        watch = sys.monitoring
        found += [(watch.get_tool(tool), watch.get_events(tool)) for tool in range(6)]
        found += [code for code in codes for t in range(6) if watch.get_local_events(t, code)]
    return found
