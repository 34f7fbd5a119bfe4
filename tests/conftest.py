import logging
import os
import shutil
import signal
import sys
import tempfile
import types

import pytest
from hypothesis import HealthCheck, settings

from hotplug.base import redaction
from hotplug.testing import TemporaryHost

from support.common import HOTPLUG, Process, declare_greet

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Background jobs ignore SIGINT, and `nohup` SIGHUP. The programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

STARTING_A_PROCESS = [
    "multiprocessing.util.spawnv_passfds",
    "os.fork",
    "os.forkpty",
    "os.posix_spawn",
    "os.posix_spawnp",
    "os.system",
    "posix.posix_spawn",
    "subprocess.Popen._execute_child",
]


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "launch" in item.fixturenames or item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.process)


@pytest.fixture(autouse=True)
def no_unmarked_process(request):
    """Keeps `make test-quick` quick. An audit hook would slow every look at a frame."""
    # Elsewhere hotplug itself runs `ps` and `uname`, for want of /proc.
    if request.node.get_closest_marker("process") or sys.platform != "linux":
        yield
        return
    attempts = []
    advice = "this test starts a process: mark it with `@pytest.mark.process`"

    def refuse(*arguments, **options):
        attempts.append(arguments)
        pytest.fail(advice)

    with pytest.MonkeyPatch.context() as patch:
        for name in STARTING_A_PROCESS:
            patch.setattr(name, refuse)
        yield
    assert not attempts, advice  # the failure may have been caught, or on another thread


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """No settings from outside, and a runtime folder that no other test or program shares."""
    for name in [name for name in os.environ if name.startswith("HOTPLUG_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(redaction, "_texts", set())  # An earlier test's secret may be any word.
    runtime = tempfile.mkdtemp(prefix="hp")
    monkeypatch.setenv("HOTPLUG_RUNTIME_DIR", runtime)
    yield
    shutil.rmtree(runtime, ignore_errors=True)


@pytest.fixture(autouse=True)
def logged():
    """The messages of the `hotplug` logger. An internal error among them fails the test."""
    messages = []
    handler, logger = logging.Handler(), logging.getLogger("hotplug")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield messages
    logger.removeHandler(handler)
    assert not [message for message in messages if "internal error" in message]


@pytest.fixture
def host(hotplug_host):
    return hotplug_host


@pytest.fixture
def greet(host):
    return declare_greet(host)


@pytest.fixture
def make_host(tmp_path):
    """Makes hosts that are not yet started, and stops them after the test."""
    hosts = []

    def make(folder="plugins", **options):
        hosts.append(TemporaryHost(tmp_path / folder, **options))
        return hosts[-1]

    yield make
    for each in reversed(hosts):
        each.stop()


@pytest.fixture
def probe(monkeypatch):
    """A module that plugins import as `probe`, to tell the test what they do."""
    module = types.ModuleType("probe")
    module.seen = []
    module.note = module.seen.append
    monkeypatch.setitem(sys.modules, "probe", module)
    return module


@pytest.fixture
def launch(tmp_path):
    """Starts `hotplug`, or another command, in the test's folder, and ends it after the test."""
    processes = []

    def start(*arguments, command=HOTPLUG, cwd=tmp_path, env=None):
        processes.append(Process([*command, *arguments], cwd, env))
        return processes[-1]

    yield start
    for process in processes:
        process.close()
