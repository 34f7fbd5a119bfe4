"""The service's tests. Each loads only the plugins that it needs."""

from pathlib import Path

import pytest
import shop
from fastapi.testclient import TestClient

import hotplug

PLUGINS = Path(__file__).parent / "plugins"
TOKEN = {"Authorization": "Bearer test-token"}


@pytest.fixture
def client(hotplug_app):
    with TestClient(shop.api) as client:
        yield client


@pytest.fixture
def stats(hotplug_app):
    hotplug_app.configure("stats", token=hotplug.Secret("test-token"))
    hotplug_app.add(PLUGINS / "stats.py")


def test_without_plugins_the_list_price_holds(client):
    assert client.get("/price/tea").json() == {"price": 4.0}
    assert client.get("/stats/quotes").status_code == 404


def test_the_discount_follows_its_configuration(hotplug_app, client):
    hotplug_app.add(PLUGINS / "discount.py")
    hotplug_app.configure("discount", rate=0.25)
    assert client.get("/price/tea").json() == {"price": 3.0}


def test_a_bad_rate_leaves_the_last_good_one(hotplug_app, client):
    hotplug_app.add(PLUGINS / "discount.toml")
    hotplug_app.add(PLUGINS / "discount.py")
    with hotplug_app.expect_problems() as problems:
        hotplug_app.configure("discount", rate=25)
    assert "below 1" in problems[0].message
    assert client.get("/price/tea").json() == {"price": 3.6}


def test_the_embargo_follows_its_file(hotplug_app):
    hotplug_app.add(PLUGINS / "embargoed.csv")
    hotplug_app.add(PLUGINS / "delivery.py")
    assert shop.objections("tea", "Atlantis") == ["no delivery to Atlantis"]
    hotplug_app.write("embargoed.csv", "country\nLemuria\n")
    assert shop.objections("tea", "Atlantis") == []


def test_the_counts_outlast_a_reload(hotplug_app, client, stats):
    client.get("/price/tea")
    hotplug_app.reload("stats")
    client.get("/price/tea")
    assert client.get("/stats/quotes", headers=TOKEN).json() == {"quotes": {"tea": 2}}


def test_the_counts_need_the_token(client, stats):
    assert client.get("/stats/quotes").status_code == 401
