"""When a change to a unit's files counts as settled. The files are real, and the clock is ours."""

import sys

import pytest

from hotplug.sources.files import listing, reading
from hotplug.sources.files.debounce import GRACE, QUIET, Debouncer
from hotplug.sources.files.reading import STILL
from hotplug.sources.unit import Pending, ScanContext

from support.common import write


def refresh(debouncer, path, now, grace=GRACE, **context):
    found = listing.list_package(str(path), "") if path.is_dir() else listing.list_file(str(path))
    return debouncer.refresh(found, str(path), ScanContext(now, **context), grace)


def closed(*paths):
    return {str(path): False for path in paths}


@pytest.fixture
def debouncer():
    return Debouncer()


@pytest.fixture
def file(debouncer, tmp_path):
    path = write(tmp_path / "hello.py", "old")
    assert refresh(debouncer, path, 0, asked=True) is None
    return path


@pytest.fixture
def package(debouncer, tmp_path):
    path = write(tmp_path / "pack" / "__init__.py", "old").parent
    assert refresh(debouncer, path, 0, asked=True) is None
    return path


@pytest.fixture
def no_lease(monkeypatch):
    monkeypatch.setattr(reading, "_lease", lambda descriptor: None)


def test_a_closed_file_settles_at_once(debouncer, file):
    file.write_text("new")
    assert refresh(debouncer, file, 10, writing=closed(file)) is None
    assert debouncer.settled == {"": b"new"}


@pytest.mark.skipif(sys.platform != "linux", reason="leases")
def test_an_open_file_settles_when_it_has_been_still(debouncer, file):
    with file.open("wb", buffering=0) as writer:
        writer.write(b"n")
        assert refresh(debouncer, file, 10, asked=True).until > 10
        writer.write(b"ew")
        assert refresh(debouncer, file, 11)
        assert refresh(debouncer, file, 10.9 + STILL)
        assert debouncer.settled == {"": b"old"}
        assert refresh(debouncer, file, 11 + STILL) is None
    assert debouncer.settled == {"": b"new"}


@pytest.mark.parametrize(
    ("writing", "asked", "waits"),
    [(True, True, True), (False, False, False), (None, False, True), (None, True, False)],
)
def test_without_a_lease_the_last_event_decides(debouncer, file, no_lease, writing, asked, waits):
    file.write_text("new")
    pending = refresh(debouncer, file, 10, writing={str(file): writing}, asked=asked)
    assert (bool(pending), debouncer.settled) == (waits, {"": b"old" if waits else b"new"})


@pytest.mark.parametrize("vanish", [lambda path: path.unlink(), lambda path: path.write_text("")])
def test_a_missing_file_is_given_up_exactly_at_the_end_of_its_grace(debouncer, file, vanish):
    vanish(file)
    assert refresh(debouncer, file, 10, asked=True)
    assert refresh(debouncer, file, 9.99 + GRACE, asked=True) == Pending(10 + GRACE)
    assert debouncer.settled == {"": b"old"}
    assert refresh(debouncer, file, 10 + GRACE, asked=True) is None
    assert debouncer.settled == {}


def test_a_file_that_came_back_gets_a_new_grace(debouncer, file):
    file.unlink()
    assert refresh(debouncer, file, 10)
    file.write_text("new")
    assert refresh(debouncer, file, 10.1, writing=closed(file)) is None
    file.unlink()
    assert refresh(debouncer, file, 10 + GRACE)
    assert debouncer.settled == {"": b"new"}


def test_each_change_to_a_package_starts_its_quiet_period_again(debouncer, package):
    one = write(package / "one.py", "1")
    assert refresh(debouncer, package, 10, writing=closed(one)) == Pending(10 + QUIET)
    two = write(package / "two.py", "2")
    assert refresh(debouncer, package, 11, writing=closed(two)) == Pending(11 + QUIET)
    assert list(debouncer.settled) == ["__init__.py"]
    assert refresh(debouncer, package, 11 + QUIET) is None
    assert sorted(debouncer.settled) == ["__init__.py", "one.py", "two.py"]


def test_a_swapped_package_waits_for_nothing(debouncer, package):
    (package / "__init__.py").unlink()
    new = write(package / "new.py", "new")
    assert refresh(debouncer, package, 10, grace=0, writing=closed(new)) is None
    assert debouncer.settled == {"new.py": b"new"}
