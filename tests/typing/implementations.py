"""Checked by mypy and pyright, never run. Each must reject just the lines marked `caught`."""

from collections.abc import Generator

import hotplug
from hotplug import implements


@hotplug.hookpoint
def greet(name: str) -> str | None: ...


@hotplug.hookpoint(firstresult=True)
def price(item: str, count: int) -> float:
    return 1.0


@hotplug.hookpoint(firstresult=True)
def tags(item: str, count: int, fresh: bool) -> list[str]:
    return []


@hotplug.hookpoint
def quoted(item: str, count: int, amount: float, user: bytes) -> None: ...


@hotplug.hookpoint
async def fetch(key: str, *, retries: int = 0) -> bytes | None: ...


@hotplug.hookpoint(firstresult=True)
async def lookup(key: str) -> int:
    return 0


@implements(greet, tryfirst=True)
def whole(name: str) -> str:
    return name


@implements(greet)
def no_answer() -> None: ...


@implements(price)
def only_the_second(count: int) -> float | None: ...


@implements(tags)
def two_of_three(item: str, fresh: bool) -> list[str]:
    return [item]


@implements(quoted)
def some_of_many(amount: float, user: bytes) -> None: ...


@implements(fetch)
async def awaited(key: str, *, retries: int = 0) -> bytes | None: ...


@implements(lookup)
def plain_for_async(key: str) -> int | None: ...


@implements(price, wrapper=True)
def discount(item: str) -> Generator[None, float, float]:
    return (yield) * 0.9


class Greeter:
    @implements(greet)
    def whole(self, name: str) -> str:
        return name

    @implements(price)
    def only_the_first(self, item: str) -> float | None: ...

    @implements(greet)  # caught
    def wrong_type(self, name: int) -> None: ...


greeter: Greeter = hotplug.register(Greeter())


@implements(greet)  # caught
def wrong_parameter_type(name: int) -> None: ...


@implements(greet)  # caught
def misspelt_parameter(nmae: str) -> None: ...


@implements(greet)  # caught
def extra_parameter(name: str, loud: bool) -> None: ...


@implements(greet)  # caught
def wrong_result(name: str) -> int:
    return 1


@implements(price)  # caught
def wrong_type_in_a_shorter_list(item: bytes) -> None: ...


@implements(price)  # caught
def wrong_first_result(item: str, count: int) -> str:
    return item


@implements(greet)  # caught
async def async_for_plain(name: str) -> None: ...


@implements(lookup)  # caught
async def wrong_async_result(key: str) -> str:
    return key


@implements(price, wrapper=True)  # caught
def wrapper_that_does_not_yield(item: str) -> float:
    return 1.0
