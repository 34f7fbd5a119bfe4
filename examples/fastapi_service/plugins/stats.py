"""Counts quotes across reloads, and serves the counts on a route of its own."""

from collections import Counter

from shop import api

from hotplug import hookimpl, keep, while_live

counts = keep("counts", Counter)


@hookimpl
def quoted(item):
    counts[item] += 1


@while_live
def route():
    @api.get("/stats")
    def stats():
        return {"quotes": counts}

    added = api.routes[-1]
    yield
    api.routes.remove(added)
