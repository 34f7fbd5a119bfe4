"""A web service whose prices, delivery rules and extra routes come from plugins.

cd examples/fastapi_service
STATS_TOKEN=open-sesame hotplug serve -m uvicorn -- shop:api
curl localhost:8000/price/tea
curl 'localhost:8000/price/tea?country=Atlantis'
curl -H 'Authorization: Bearer open-sesame' localhost:8000/stats/quotes

Edit any file in plugins/ while it runs. `pytest` runs its tests.
"""

from fastapi import FastAPI, HTTPException

import hotplug

PRICES = {"tea": 4.0, "coffee": 5.0}
api = FastAPI()
# All the hook calls of a request see the same plugins, whatever is saved meanwhile.
api.add_middleware(hotplug.asgi.Middleware)


@hotplug.hookpoint(errors="raise")
def objections(item: str, country: str) -> str | None:
    """Say why an item cannot be sold."""


@hotplug.hookpoint(firstresult=True)
async def price(item: str) -> float:
    return PRICES[item]


@hotplug.hookpoint
def quoted(item: str, amount: float) -> None: ...


@api.get("/price/{item}")
async def quote(item: str, country: str = "") -> dict[str, float]:
    if item not in PRICES:
        raise HTTPException(404, "no such item")
    if reasons := objections(item, country):
        raise HTTPException(403, reasons)
    amount = await price(item)
    quoted(item, amount)
    return {"price": amount}
