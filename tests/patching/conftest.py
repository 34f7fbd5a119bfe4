import pytest

from support.patching import Project


@pytest.fixture
def unstarted(tmp_path, make_host, monkeypatch):
    """A project that has no host yet."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    yield (project := Project(folder, make_host))
    project.forget()


@pytest.fixture
def project(unstarted):
    unstarted.start()
    return unstarted
