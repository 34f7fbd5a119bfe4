"""Finds a plugin's implementations, and checks them against their hook points."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import pluggy

from hotplug.base.errors import Problem, did_you_mean
from hotplug.hooks.model.params import Kind, Params
from hotplug.hooks.model.provider import Impl, Provider
from hotplug.hooks.model.spec import Spec

hookimpl = pluggy.HookimplMarker("hotplug")
_DATA = frozenset({str, bytes, int, float, bool, tuple, list, dict, set, type(None), ModuleType})


def find_impls(
    provider: Provider,
    plugin: object,
    is_borrowed: Callable[[Callable[..., Any]], bool],
    project: str = "hotplug",
    manager: pluggy.PluginManager | None = None,
) -> dict[str, list[Impl]]:
    """Collect the marked callables of a module or object, and of the objects that it registered.

    Those that the plugin has merely imported from another are left out. If a manager is given,
    its `parse_hookimpl_opts` decides which functions count.
    """
    finder = _finder(project) if manager is None else manager
    marked = [each for each in _marked(plugin, finder) if not is_borrowed(each[1])]
    marked += (each for other in provider.registered for each in _marked(other, finder))
    found: dict[str, list[Impl]] = {}
    for name, function, options in marked:
        impl = Impl(provider, name, function, options)
        siblings = found.setdefault(impl.hook, [])
        if not any(_is_same(sibling.function, function) for sibling in siblings):
            siblings.append(impl)
    return found


def _is_same(one: object, other: object) -> bool:
    """A bound method is a new object each time that it is looked up."""
    return one is other or (type(one) is type(other) is MethodType and one == other)


@functools.cache
def _finder(project: str) -> pluggy.PluginManager:
    """A manager only in that it reads marks. Adoption passes over it, as it has no hooks."""
    finder = pluggy.PluginManager.__new__(pluggy.PluginManager)
    vars(finder)["project_name"] = project
    return finder


def _marked(
    plugin: object, finder: pluggy.PluginManager
) -> Iterator[tuple[str, Callable[..., Any], pluggy.HookimplOpts]]:
    is_module = type(plugin) is ModuleType
    for name in sorted(vars(plugin)) if is_module else dir(plugin):
        value: Any = vars(plugin)[name] if is_module else inspect.getattr_static(plugin, name, None)
        if type(value) in _DATA:
            continue
        if type(value) in (FunctionType, MethodType, staticmethod, classmethod):
            options = finder.parse_hookimpl_opts(plugin, name)
        else:
            options = own_attributes(value).get(f"{finder.project_name}_impl")
        if isinstance(options, dict):
            yield name, getattr(plugin, name), options


def own_attributes(value: object) -> dict[str, Any]:
    """The attributes of a callable, even of one that pluggy passes over, such as `lru_cache`'s.

    It wakes no proxy.
    """
    if not callable(value) or issubclass(type(value), type):
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except Exception:
        return {}


def mismatch(impl: Impl, spec: Spec) -> Problem | None:
    """Why an implementation cannot answer a hook point, if it cannot."""
    message = _wrong_kind(impl, spec) or _wrong_params(impl.params, spec)
    return impl.place.problem("mismatch", message) if message else None


def _wrong_kind(impl: Impl, spec: Spec) -> str | None:
    name = spec.name
    if impl.wrapper and impl.hookwrapper:
        return f"{name} is marked both wrapper=True and hookwrapper=True; keep one of them"
    if impl.variants and spec.workload is None and spec.body is not None:
        return f"{name} has variants, but its hook point has no workload=; add that, or drop them"
    if impl.wraps and spec.historic:
        return f"{name} is historic, so it cannot have a wrapper; write a plain implementation"
    if impl.wraps and not impl.flags & inspect.CO_GENERATOR:
        return f"a wrapper of {name} must be a plain generator: a `def` with one `yield`"
    if not spec.is_async and impl.flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return f"{name} is `async def`, but its hook point is not; make it a plain `def`"
    return None


def _wrong_params(params: Params, spec: Spec) -> str | None:
    offered = [param.name for param in spec.params]
    skipped = None
    for name, kind, optional in params:
        if kind in (Kind.STAR, Kind.STARS):
            continue
        if name not in offered and not optional:
            advice = did_you_mean(name, offered) or "; remove it, or give it a default"
            return f"the hook point {spec.signature} has no parameter {name!r}{advice}"
        if kind is Kind.POSITIONAL and name not in offered:
            skipped = name
        elif kind is Kind.POSITIONAL and skipped:
            return f"{name!r} cannot be passed after {skipped!r}, which is unknown; drop the `/`"
    return None
