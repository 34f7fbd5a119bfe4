import pytest

from hotplug.rollout import split

from support.common import saying


@pytest.fixture(autouse=True)
def seeded():
    split.chance.seed(1)


@pytest.fixture
def start(make_host):
    """Starts a host with trials on, on these files or else on a plugin `a` that says "old"."""

    def start(files=None, **settings):
        host = make_host(**(settings if "shadow" in settings else {"canary": 0.1} | settings))
        for name, source in ({"a.py": saying("old")} if files is None else files).items():
            host.write(name, source)
        return host.start()

    return start
