import pytest

from hotplug.rollout import split

from support.restarts import Program


@pytest.fixture
def program(make_host, tmp_path):
    split.chance.seed(1)
    return Program(make_host, tmp_path)
