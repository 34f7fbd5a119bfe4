"""Every use of pluggy's private parts. `test_pluggy_private.py` fails if they change.

Adoption replaces the program's own hook calls. On a pluggy that has changed, that could break them
or silently skip a step, so importing this module then raises `HotplugError`. The parts are checked
and not the version number, which lets a release that changes none of them work at once.
"""

from __future__ import annotations

import copy
import importlib
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from types import CodeType
from typing import Any

import pluggy

from hotplug.base.errors import HotplugError
from hotplug.base.text import some

_KNOWN_VERSIONS = "pluggy>=1.6,<1.8"
_SLOTS = {"name", "spec", "_hookexec", "_hookimpls", "_call_history"}
_PARAMETERS = {
    "HookCaller.__init__": "self name hook_execute",
    "HookCaller._add_hookimpl": "self hookimpl",
    "HookCaller._remove_plugin": "self plugin",
    "HookCaller._verify_all_args_are_provided": "self kwargs",
    "HookCaller.call_historic": "self result_callback kwargs",
    "HookCaller.call_extra": "self methods kwargs",
    "HookImpl.__init__": "self plugin plugin_name function hook_impl_opts",
    "PluginManager._verify_hook": "self hook hookimpl",
    "PluginManager._hookexec": "self hook_name methods kwargs firstresult",
}
_USED_BY_A_CALL = _SLOTS | {
    *("is_historic", "_verify_all_args_are_provided", "_apply_defaults", "kwargdefaults"),
    *("opts", "get", "copy"),
}
"""The attributes that `HookCaller.__call__` may use. Any other is a step that ours would skip."""
_USERS_OF_THE_LIST = {
    *("__init__", "__call__", "call_extra", "call_historic"),
    *("get_hookimpls", "_add_hookimpl", "_remove_plugin"),
}
_IMPORTED = {"_callers": "_multicall", "_hooks": "_SubsetHookCaller"}


def _check_pluggy() -> None:
    """Raise `HotplugError` if the installed pluggy cannot be adopted safely."""
    if changed := [*_changed_methods(), *_changed_state(), *_missing_imports()]:
        raise HotplugError(
            f"cannot adopt plugin managers of pluggy {pluggy.__version__}, because this hotplug "
            f"does not know its private parts ({some(changed)}); upgrade hotplug, "
            f"run `pip install '{_KNOWN_VERSIONS}'`, or leave out --adopt"
        )


def _changed_methods() -> Iterator[str]:
    for name, expected in _PARAMETERS.items():
        owner, _, method = name.partition(".")
        function = getattr(getattr(pluggy, owner, None), method, None)
        found = list(inspect.signature(function).parameters.values()) if function else []
        count = len(expected.split())
        has_new_required = any(each.default is each.empty for each in found[count:])
        if [each.name for each in found[:count]] != expected.split() or has_new_required:
            yield name


def _changed_state() -> Iterator[str]:
    caller = getattr(pluggy, "HookCaller", object)
    if set(getattr(caller, "__slots__", ())) != _SLOTS:
        yield "HookCaller.__slots__"
    if not _names_used(caller.__call__) <= _USED_BY_A_CALL:
        yield "HookCaller.__call__"
    for name, method in vars(caller).items():
        if "_hookimpls" in _names_used(method) and name not in _USERS_OF_THE_LIST:
            yield f"HookCaller.{name}"
    if "_name2plugin" not in _names_used(pluggy.PluginManager.get_plugin):
        yield "PluginManager.get_plugin"


def _names_used(function: object) -> set[str]:
    return set(function.__code__.co_names) if inspect.isfunction(function) else set()


def _missing_imports() -> Iterator[str]:
    for module, name in _IMPORTED.items():
        try:
            getattr(importlib.import_module(f"{pluggy.__name__}.{module}"), name)
        except (ImportError, AttributeError):
            yield f"{module}.{name}"


_check_pluggy()  # The classes below cannot even be defined on a pluggy that has changed.

_pluggy: Any = pluggy
_Stock: Any = pluggy.HookCaller
_DEFAULTS = dict.fromkeys(("wrapper", "hookwrapper", "optionalhook", "tryfirst", "trylast"), False)
_HAS_SPEC_DEFAULTS = hasattr(_Stock, "_apply_defaults")
"""Since pluggy 1.7, a call is given the default values of its hook's specification."""


def facade(distribution: Any) -> object:
    """A distribution as `list_plugin_distinfo` gives it."""
    try:
        from pluggy._compat import DistFacade
    except ImportError:  # Before 1.7 it was beside the manager.
        return _pluggy._manager.DistFacade(distribution)
    return DistFacade(distribution)


class Own(list[pluggy.HookImpl]):
    """The implementations that the program registered, where pluggy keeps them, and our state."""

    __slots__ = ("calls", "cell", "key", "link", "memo")
    calls: int
    """How often the hook has been called. Threads may lose a count, which does no harm."""
    cell: Any
    key: object
    link: Any
    """The `AdoptedManager` of its manager."""
    memo: tuple[object, list[pluggy.HookImpl]]
    """One commit's answers, and the list of all implementations that goes with them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


class Caller(_Stock):  # type: ignore[misc]
    """A hook of an adopted manager. A call holds its commit's entry, as a hook point's does."""

    __slots__ = ()
    own = _Stock._hookimpls
    without: Set[object] = frozenset()

    def __call__(self, **kwargs: object) -> Any:
        assert self._call_history is None, (
            "Cannot directly call a historic hook - use call_historic instead."
        )
        own, spec = self.own, self.spec
        own.calls += 1
        given = kwargs
        if _HAS_SPEC_DEFAULTS and spec and spec.kwargdefaults:
            given = self._apply_defaults(kwargs)
        self._verify_all_args_are_provided(given)
        _hotplug_entry = own.cell.cell_contents[0][own.key]
        try:
            answers, impls = own.memo
            if answers is not _hotplug_entry[0]:
                impls = own.link.merge(self.name, own, _hotplug_entry[0])
            impls = impls.copy() if type(self) is Caller else _less(impls, self.without)
            first = spec.opts.get("firstresult", False) if spec else False
            return self._hookexec(self.name, impls, given, first)
        except Exception:
            own.link.raised(_hotplug_entry[0])
            raise
        finally:
            del _hotplug_entry

    def call_extra(self, methods: Any, kwargs: Mapping[str, object]) -> Any:
        self.own.calls += 1
        return self._through(self._entry(), "call_extra", methods, kwargs)

    def call_historic(self, result_callback: Any = None, kwargs: Any = None) -> None:
        history, own = self._call_history, self.own
        assert history is not None
        given = self._apply_defaults(kwargs or {}) if _HAS_SPEC_DEFAULTS else kwargs or {}
        call, record = (given, result_callback), own.link.record
        self._through(record(history, call, own.key), "call_historic", result_callback, kwargs)

    @property
    def _hookimpls(self) -> list[pluggy.HookImpl]:
        return self.own if self.own.link.is_hiding() else self._merged(self._entry()[0])

    def _add_hookimpl(self, hookimpl: pluggy.HookImpl) -> None:
        self.own[:] = inserted(self.own, [hookimpl])
        self.own.link.forget()

    def _remove_plugin(self, plugin: object) -> None:
        self.own[:] = [impl for impl in self.own if impl.plugin != plugin]
        self.own.link.forget()

    def _entry(self) -> Any:
        return self.own.cell.cell_contents[0][self.own.key]

    def _merged(self, answers: object) -> list[pluggy.HookImpl]:
        known, impls = self.own.memo
        if known is not answers:
            impls = self.own.link.merge(self.name, self.own, answers)
        return _less(impls, self.without) if self.without else list(impls)

    def _through(self, _hotplug_entry: Any, method: str, *args: Any) -> Any:
        """Have pluggy make a call, on a stock caller that has one commit's implementations."""
        stock = _Stock(self.name, self._hookexec)
        stock.spec, stock._call_history = self.spec, [] if self.is_historic() else None
        try:
            stock._hookimpls = self._merged(_hotplug_entry[0])
            return getattr(stock, method)(*args)
        except Exception:
            self.own.link.raised(_hotplug_entry[0])
            raise
        finally:
            del _hotplug_entry

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a stock hook, with the program's own implementations."""
        state = {name: getattr(self, name) for name in _Stock.__slots__}
        return _Stock, ("", None), (None, state | {"_hookimpls": self.own})


class Subset(Caller):
    """What `subset_hook_caller` gives for a `Caller`."""

    __slots__ = ("_orig", "without")
    spec = property(operator.attrgetter("_orig.spec"))
    _call_history = property(operator.attrgetter("_orig._call_history"))

    def __init__(self, caller: Caller, without: Set[object]) -> None:
        self._orig, self.without = caller, without
        self.name, self._hookexec = caller.name, caller._hookexec  # type: ignore[misc]
        self.own = caller.own

    def __reduce__(self) -> tuple[Any, ...]:
        return _pluggy._hooks._SubsetHookCaller, (self._orig, self.without)


def _less(impls: list[pluggy.HookImpl], plugins: Set[object]) -> list[pluggy.HookImpl]:
    return [impl for impl in impls if impl.plugin not in plugins]


def take_over(caller: Any, cell: object, key: object, link: object) -> Own:
    own = Own()
    own.calls = 0
    own.cell, own.key, own.link, own.memo = cell, key, link, (None, [])
    own += caller._hookimpls  # no call in between, so no other thread's `register` either
    caller._hookimpls = own
    caller.__class__ = Caller
    return own


def give_back(caller: Any) -> None:
    """Its list stays an `Own`, which pluggy takes for a plain one, and a call under way needs."""
    caller.__class__ = _Stock


def inserted(impls: Iterable[pluggy.HookImpl], new: Iterable[pluggy.HookImpl]) -> list[Any]:
    """The list that pluggy would have after registering `new`, in that order."""
    scratch = _Stock("", None)
    scratch._hookimpls = found = list(impls)
    for impl in new:
        scratch._add_hookimpl(impl)
    return found


def new_impl(plugin: object, name: str, function: Any, options: Any) -> pluggy.HookImpl:
    return pluggy.HookImpl(plugin, name, function, _DEFAULTS | {"specname": None} | options)


def with_function(impl: Any, function: Callable[..., Any]) -> Any:
    """A copy that takes the same arguments, and passes them to `function`."""
    changed = copy.copy(impl)
    changed.function = function
    return changed


def verify(manager: Any, caller: pluggy.HookCaller, impl: pluggy.HookImpl) -> None:
    manager._verify_hook(caller, impl)


def history(caller: Any) -> list[tuple[Mapping[str, object], Callable[[Any], None] | None]]:
    return caller._call_history or []


def call_one(caller: Any, impl: pluggy.HookImpl, kwargs: Mapping[str, object]) -> Any:
    return caller._hookexec(caller.name, [impl], kwargs, False)


def calls_of(caller: Any) -> int:
    return int(Caller.own.__get__(caller).calls)


def project_of(caller: Any) -> object:
    """The project name of the manager that a hook belongs to."""
    return getattr(getattr(caller._hookexec, "__self__", None), "project_name", None)


def names_of(manager: Any) -> Any:
    return manager._name2plugin


def set_names(manager: Any, names: Mapping[str, object]) -> None:
    manager._name2plugin = names


def is_call_loop(code: CodeType) -> bool:
    return code is _pluggy._callers._multicall.__code__
