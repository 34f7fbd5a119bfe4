"""A key of `[tool.hotplug]` may have hyphens or underscores."""

import pytest

from hotplug import Host, UsageError

from support.common import write


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def settings(*lines):
        write(tmp_path / "pyproject.toml", "\n".join(["[tool.hotplug]", *lines]))
        return Host().settings

    return settings


def test_both_spellings_are_taken(settings):
    found = settings("load-timeout = 5", "load_timeout = 5.0", "allow-world-writable = true")
    assert (found.load_timeout, found.allow_world_writable) == (5, True)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["load-timeout = 5", "load_timeout = 6"], "load-timeout and load_timeout are the same"),
        (['load-timeout = "soon"'], "load-timeout must be a number"),
        (["load-timout = 5"], "'load-timout' is unknown; did you mean 'load_timeout'"),
    ],
)
def test_a_mistake_names_the_key_as_it_is_written(settings, lines, message):
    with pytest.raises(UsageError, match=message):
        settings(*lines)
