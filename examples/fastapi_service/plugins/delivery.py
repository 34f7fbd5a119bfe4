"""Refuses the countries that embargoed.csv lists. An edit to that file reloads this plugin."""

import csv

import shop

import hotplug

rows = csv.DictReader(hotplug.read_text("embargoed.csv").splitlines())
embargoed = {row["country"] for row in rows}


@hotplug.implements(shop.objections)
def undeliverable(country: str) -> str | None:
    return f"no delivery to {country}" if country in embargoed else None
