import pytest

from support.common import declare_greet


@pytest.fixture(params=["events", "poll"])
def watching(request, make_host):
    """A running host that follows the disk by itself, and its hook point."""
    host = make_host(watch=True, poll=request.param == "poll").start()
    return host, declare_greet(host)
