"""Takes a share off every price. The share is in discount.toml."""

from collections.abc import Generator
from dataclasses import dataclass

import shop

import hotplug


@dataclass(frozen=True)
class Discount:
    rate: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.rate < 1:
            raise ValueError("rate must be at least 0, and below 1")


discount = hotplug.config(Discount)


@hotplug.implements(shop.price, wrapper=True)
def reduced() -> Generator[None, float, float]:
    return round((yield) * (1 - discount.rate), 2)
