"""Counts quotes across reloads, and serves the counts to those who have the token."""

import collections
import secrets
from dataclasses import dataclass

import shop
from fastapi import FastAPI, Header, HTTPException

import hotplug


@dataclass(frozen=True)
class Access:
    token: hotplug.Secret


class QuoteCounter:
    """The number of quotes for each item."""

    def __init__(self) -> None:
        self.counts: collections.Counter[str] = hotplug.keep("counts", collections.Counter)

    @hotplug.implements(shop.quoted)
    def count(self, item: str) -> None:
        self.counts[item] += 1


access = hotplug.config(Access)
counter = hotplug.register(QuoteCounter())
api = FastAPI()
hotplug.mount("/stats", api)


@api.get("/quotes")
async def quotes(authorization: str = Header("")) -> dict[str, dict[str, int]]:
    expected = f"Bearer {access.token.reveal()}"
    if not secrets.compare_digest(authorization.encode(), expected.encode()):
        raise HTTPException(401, "a token is needed")
    return {"quotes": counter.counts}
