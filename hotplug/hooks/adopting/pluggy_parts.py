"""Every use of pluggy's private parts. `tests/test_pluggy_parts.py` fails if they change."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Set
from types import CodeType
from typing import Any

import pluggy
from pluggy._callers import _multicall
from pluggy._compat import DistFacade

_Stock: Any = pluggy.HookCaller
_DEFAULTS = dict.fromkeys(("wrapper", "hookwrapper", "optionalhook", "tryfirst", "trylast"), False)
facade: Callable[[Any], object] = DistFacade


class Own(list[pluggy.HookImpl]):
    """The implementations that the program registered, where pluggy keeps them, and our state."""

    __slots__ = ("cell", "key", "link", "memo")
    cell: Any
    key: object
    link: Any
    """The `Managed` of its manager."""
    memo: tuple[object, list[pluggy.HookImpl]]
    """One commit's answers, and the list of all implementations that goes with them."""


class Caller(_Stock):  # type: ignore[misc]
    """A hook of an adopted manager. A call holds its commit's entry, as a hook point's does."""

    __slots__ = ()
    own = _Stock._hookimpls

    def __call__(self, **kwargs: object) -> Any:
        assert self._call_history is None, (
            "Cannot directly call a historic hook - use call_historic instead."
        )
        given = self._apply_defaults(kwargs)
        self._verify_all_args_are_provided(given)
        own, spec = self.own, self.spec
        entry = own.cell.cell_contents[0][own.key]
        try:
            answers, impls = own.memo
            if answers is not entry[0]:
                impls = own.link.merge(self, entry[0])
            first = spec.opts.get("firstresult", False) if spec else False
            return self._hookexec(self.name, impls.copy(), given, first)
        except Exception:
            own.link.raised(entry[0])
            raise
        finally:
            del entry

    def call_extra(self, methods: Any, kwargs: Mapping[str, object]) -> Any:
        return _through(self, _entry(self), (), "call_extra", methods, kwargs)

    def call_historic(self, result_callback: Any = None, kwargs: Any = None) -> None:
        _historic(self, (), result_callback, kwargs)

    @property
    def _hookimpls(self) -> list[pluggy.HookImpl]:
        return self.own if self.own.link.is_hiding() else _merged(self, _entry(self)[0])

    def _add_hookimpl(self, hookimpl: pluggy.HookImpl) -> None:
        self.own[:] = inserted(self.own, [hookimpl])
        forget(self)

    def _remove_plugin(self, plugin: object) -> None:
        self.own[:] = [impl for impl in self.own if impl.plugin != plugin]
        forget(self)


class Subset(_Stock):  # type: ignore[misc]
    """What `subset_hook_caller` gives for a `Caller`."""

    def __init__(self, caller: Any, without: Set[object]) -> None:
        self._orig, self._without = caller, without
        self.name, self.spec = caller.name, caller.spec
        self._hookexec, self._call_history = caller._hookexec, caller._call_history

    def __call__(self, **kwargs: object) -> Any:
        return _through(self._orig, _entry(self._orig), self._without, "__call__", **kwargs)

    def call_extra(self, methods: Any, kwargs: Mapping[str, object]) -> Any:
        caller = self._orig
        return _through(caller, _entry(caller), self._without, "call_extra", methods, kwargs)

    def call_historic(self, result_callback: Any = None, kwargs: Any = None) -> None:
        _historic(self._orig, self._without, result_callback, kwargs)

    @property
    def _hookimpls(self) -> list[pluggy.HookImpl]:
        return [impl for impl in self._orig._hookimpls if impl.plugin not in self._without]


def _entry(caller: Any) -> Any:
    own = _Stock._hookimpls.__get__(caller)
    return own.cell.cell_contents[0][own.key]


def _merged(caller: Any, answers: object) -> list[pluggy.HookImpl]:
    own: Own = _Stock._hookimpls.__get__(caller)
    known, impls = own.memo
    return impls if known is answers else own.link.merge(caller, answers)


def _through(
    caller: Any, entry: Any, without: Any, method: str, /, *args: Any, **kwargs: Any
) -> Any:
    """Have pluggy make a call, on a stock caller that has one commit's implementations."""
    stock, answers = _Stock(caller.name, caller._hookexec), entry[0]
    stock.spec, stock._call_history = caller.spec, [] if caller.is_historic() else None
    impls = _merged(caller, answers)
    stock._hookimpls = [impl for impl in impls if not without or impl.plugin not in without]
    try:
        return getattr(stock, method)(*args, **kwargs)
    except Exception:
        _Stock._hookimpls.__get__(caller).link.raised(answers)
        raise
    finally:
        del entry


def _historic(caller: Any, without: Any, callback: Any, kwargs: Any) -> None:
    assert caller._call_history is not None
    own, call = _Stock._hookimpls.__get__(caller), (caller._apply_defaults(kwargs or {}), callback)
    record = own.link.record
    _through(
        caller,
        record(caller._call_history, call, own.key),
        without,
        "call_historic",
        callback,
        kwargs,
    )


def take_over(caller: Any, cell: object, key: object, link: object) -> None:
    own = Own(caller._hookimpls)
    own.cell, own.key, own.link, own.memo = cell, key, link, (None, [])
    caller._hookimpls = own
    caller.__class__ = Caller


def give_back(caller: Any) -> None:
    """Its list stays an `Own`, which pluggy takes for a plain one, and a call under way needs."""
    forget(caller)
    caller.__class__ = _Stock


def remember(caller: Any, answers: object, impls: list[pluggy.HookImpl]) -> None:
    _Stock._hookimpls.__get__(caller).memo = (answers, impls)


def forget(caller: Any) -> None:
    remember(caller, None, [])


def own_impls(caller: Any) -> list[pluggy.HookImpl]:
    return list(_Stock._hookimpls.__get__(caller))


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
