"""The examples and the bundled plugins, run as their docstrings say."""

import contextlib
import logging
import re
import shutil

import httpx

from support.common import ROOT, free_port, states, wait_until


def copy(name, tmp_path):
    shutil.copytree(ROOT / "examples" / name, tmp_path, dirs_exist_ok=True)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def test_the_demo(launch):
    served = launch("serve", "--app-dir", "examples/greeter", "app:main", cwd=ROOT)
    served.prints("['hello world']")
    served.logs("hotplug: live: hello, log_levels, memory_alarm")


def test_the_fastapi_service(tmp_path, launch):
    copy("fastapi_service", tmp_path)
    port = free_port()
    served = launch("serve", "-m", "uvicorn", "--", "shop:api", "--port", port)

    def get(path):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).json()

    assert wait_until(lambda: get("/price/tea"), explain=served.explain) == {"price": 3.6}
    assert get("/stats") == {"quotes": {"tea": 1}}
    edit(tmp_path / "plugins" / "stats.py", '{"quotes": counts}', '{"edited": counts}')
    wait_until(lambda: get("/stats") == {"edited": {"tea": 1}})
    edit(tmp_path / "plugins" / "discount.py", "0.10", "0.50")
    wait_until(lambda: get("/price/tea") == {"price": 2.0})
    (tmp_path / "plugins" / "stats.py").unlink()
    wait_until(lambda: get("/stats") == {"detail": "Not Found"})


def test_the_asyncio_worker_loses_no_message(tmp_path, launch):
    copy("asyncio_worker", tmp_path)
    served = launch("serve", "worker:main")
    served.prints("wrote message")
    edit(tmp_path / "plugins" / "batcher.py", "wrote", "stored")
    served.prints("stored message")
    served.end()
    numbers = list(map(int, re.findall(r"\d+", served.stdout)))
    assert numbers == list(range(1, len(numbers) + 1))


def test_log_levels(host):
    path, logger = host.add(ROOT / "plugins" / "log_levels.py"), logging.getLogger("some.library")
    for old, new in (("= {}", '= {"some.library": "DEBUG"}'), ('"DEBUG"}\n', '"LOUD"}\n')):
        edit(path, old, new)
        host.sync()
        assert logger.level == logging.DEBUG
    assert states(host) == {"log_levels": "stale"}
    host.remove("log_levels.py")
    assert logger.level == logging.NOTSET


def test_memory_alarm(host, caplog):
    path = host.add(ROOT / "plugins" / "memory_alarm.py")
    edit(path, "FLOOR_MB = 200\nEVERY = 5.0", "FLOOR_MB = 1\nEVERY = 0.01")
    host.sync()
    wait_until(lambda: "peak memory is" in caplog.text)
