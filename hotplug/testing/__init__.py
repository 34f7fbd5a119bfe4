"""For plugin authors' tests: the fixtures `hotplug_app` and `hotplug_host`. pytest finds them."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from hotplug.testing.app_host import AppHost, as_default_host
from hotplug.testing.temporary_host import TemporaryHost

__all__ = ["AppHost", "TemporaryHost", "hotplug_app", "hotplug_host"]


@pytest.fixture
def hotplug_host(tmp_path: Path) -> Iterator[TemporaryHost]:
    """A running host of its own on an empty temporary folder, stopped after the test."""
    with TemporaryHost(tmp_path / "plugins") as host:
        yield host


@pytest.fixture
def hotplug_app(tmp_path_factory: pytest.TempPathFactory) -> Iterator[AppHost]:
    """The default host, on an empty temporary folder. A plugin that fails, fails the test."""
    __tracebackhide__ = True
    with as_default_host(tmp_path_factory.mktemp("plugins")) as host:
        yield host


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Report plugins' problems as the test's failure, and not as an error of its teardown."""
    __tracebackhide__ = True
    host = getattr(item, "funcargs", {}).get("hotplug_app")
    if not isinstance(host, AppHost):
        return (yield)
    try:
        yield
    except BaseException as error:
        for report in host._problems.take_unexpected(is_final=True):
            error.add_note(f"hotplug: {report}")
        raise
    host._check(is_final=True)
    host._warn_of_unused()
