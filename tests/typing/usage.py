"""Checked by mypy, never run. Under --strict, an ignore that is not needed is an error too."""

from typing import assert_type

import hotplug


@hotplug.hookpoint
def greet(name: str, *, loud: bool = False) -> str | None: ...


@hotplug.hookpoint(historic=True, errors="raise")
def count(limit: int) -> int | None: ...


@hotplug.hookpoint(firstresult=True)
def price(item: str) -> float:
    return 1.0


@hotplug.hookpoint
async def fetch(key: str) -> bytes | None: ...


@hotplug.Host().hookpoint(firstresult=True)
async def first(key: str) -> bytes | None: ...


async def connect() -> set[int]:
    return set()


async def use() -> None:
    assert_type(greet("world", loud=True), list[str])
    assert_type(count(limit=1), list[int])
    assert_type(price("tea"), float)
    assert_type(await fetch("k"), list[bytes])
    assert_type(await first("k"), bytes | None)
    assert_type(hotplug.keep("k", lambda: [1]), list[int])
    assert_type(hotplug.keep("k", connect), set[int])
    greet(1)  # type: ignore[arg-type]
    hotplug.no_such_name()  # type: ignore[attr-defined]
