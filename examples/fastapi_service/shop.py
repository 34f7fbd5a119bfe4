"""A web service whose prices and routes come from plugins.

cd examples/fastapi_service
hotplug serve -m uvicorn -- shop:api
curl localhost:8000/price/tea
"""

from fastapi import FastAPI, HTTPException

import hotplug

PRICES = {"tea": 4.0, "coffee": 5.0}
api = FastAPI()


@hotplug.hookpoint(firstresult=True)
async def price(item: str) -> float:
    return PRICES[item]


@hotplug.hookpoint
def quoted(item: str, amount: float) -> None: ...


@api.get("/price/{item}")
async def quote(item: str) -> dict[str, float]:
    if item not in PRICES:
        raise HTTPException(404, "no such item")
    with hotplug.pinned():  # both calls see the same plugins, whatever is saved meanwhile
        amount = await price(item)
        quoted(item, amount)
    return {"price": amount}
