"""What the tests of `trace`, `top`, `stacks` and `memory` share."""

import gc
import importlib.util
import sys
import tracemalloc

from support import write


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
