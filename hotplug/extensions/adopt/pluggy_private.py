"""Every use of pluggy's private parts. `test_pluggy_private.py` fails if they change."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Set
from types import CodeType
from typing import Any

import pluggy
from pluggy._callers import _multicall
from pluggy._compat import DistFacade
from pluggy._hooks import _SubsetHookCaller

_Stock: Any = pluggy.HookCaller
_DEFAULTS = dict.fromkeys(("wrapper", "hookwrapper", "optionalhook", "tryfirst", "trylast"), False)
facade: Callable[[Any], object] = DistFacade


class Own(list[pluggy.HookImpl]):
    """The implementations that the program registered, where pluggy keeps them, and our state."""

    __slots__ = ("cell", "key", "link", "memo")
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
        given = self._apply_defaults(kwargs) if spec and spec.kwargdefaults else kwargs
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
        return self._through(self._entry(), "call_extra", methods, kwargs)

    def call_historic(self, result_callback: Any = None, kwargs: Any = None) -> None:
        history, own = self._call_history, self.own
        assert history is not None
        call, record = (self._apply_defaults(kwargs or {}), result_callback), own.link.record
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
        return _SubsetHookCaller, (self._orig, self.without)


def _less(impls: list[pluggy.HookImpl], plugins: Set[object]) -> list[pluggy.HookImpl]:
    return [impl for impl in impls if impl.plugin not in plugins]


def take_over(caller: Any, cell: object, key: object, link: object) -> Own:
    own = Own()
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


def names_of(manager: Any) -> Any:
    return manager._name2plugin


def set_names(manager: Any, names: Mapping[str, object]) -> None:
    manager._name2plugin = names


def is_call_loop(code: CodeType) -> bool:
    return code is _multicall.__code__
