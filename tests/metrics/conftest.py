import threading
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def pool(host, probe):
    """Threads for calls that wait for `probe.gate`, which opens before the host stops."""
    probe.gate = threading.Event()
    with ThreadPoolExecutor(8) as threads:
        yield threads
        probe.gate.set()
