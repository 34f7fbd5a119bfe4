"""The examples and the bundled plugins, run as their docstrings say."""

import asyncio
import contextlib
import logging
import re
import shutil
import sys

import httpx
import pytest

from support.common import ROOT, free_port, run, states, wait_until, write
from support.manual import README, blocks, files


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


@pytest.mark.long
def test_the_demo_of_a_trial(launch):
    demo = launch(ROOT / "examples/trial/shop.py", command=[sys.executable])
    assert demo.wait() == 0
    printed = re.sub(r"of \d+", "of N", f"{demo.stderr}\n{demo.stdout}")
    for page in (README, ROOT / "docs/trials.md"):
        shown = next(code for _, code in blocks(page) if "on trial with" in code)
        assert re.sub(r"of \d+", "of N", shown).strip() in printed


def test_serving_with_a_canary(launch, tmp_path):
    write(tmp_path / "app.py", files(README)["app.py"].replace("sleep(1)", "sleep(0.001)"))
    hello = write(tmp_path / "plugins/hello.py", files(README)["plugins/hello.py"])
    served = launch("serve", "app:main", "--canary", "10%")
    served.prints("hello world")
    edit(hello, "{name}", "{nmae}")
    served.logs("rejected, generation 1 keeps serving: 4 of 4 calls raised")
    served.prints("hello world")


def test_the_fastapi_service(tmp_path, launch):
    copy("fastapi_service", tmp_path)
    port, plugins = free_port(), tmp_path / "plugins"
    arguments = ["serve", "-m", "uvicorn", "--", "shop:api", "--port", port]
    served = launch(*arguments, env={"STATS_TOKEN": "open-sesame"})

    def get(path):
        with contextlib.suppress(httpx.TransportError):
            url, token = f"http://127.0.0.1:{port}{path}", {"Authorization": "Bearer open-sesame"}
            return httpx.get(url, headers=token, trust_env=False).json()

    assert wait_until(lambda: get("/price/tea"), 60, served.explain) == {"price": 3.6}
    assert get("/stats/quotes") == {"quotes": {"tea": 1}}
    edit(plugins / "stats.py", '{"quotes": counter.counts}', '{"edited": counter.counts}')
    wait_until(lambda: get("/stats/quotes") == {"edited": {"tea": 1}})
    edit(plugins / "discount.toml", "0.10", "0.50")
    wait_until(lambda: get("/price/tea") == {"price": 2.0})
    edit(plugins / "embargoed.csv", "Atlantis", "Lemuria")
    wait_until(lambda: get("/price/tea?country=Lemuria") == {"detail": ["no delivery to Lemuria"]})
    (plugins / "stats.py").unlink()
    wait_until(lambda: get("/stats/quotes") == {"detail": "Not Found"})


@pytest.mark.long
@pytest.mark.process
def test_the_fastapi_service_s_own_tests(tmp_path):
    copy("fastapi_service", tmp_path)
    done = run("-m", "pytest", "-q", cwd=tmp_path, command=[sys.executable])
    assert done.returncode == 0 and "6 passed" in done.stdout, done.stdout


def test_the_manual_s_mount_is_inside_its_authentication(host, monkeypatch):
    sources, program = files(ROOT / "docs/web.md"), {}
    monkeypatch.setenv("TOKEN", "right")
    exec(sources["guarded.py"], program)
    host.write("stats.py", sources["plugins/stats.py"])

    async def get(token):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(program["api"])) as client:
            headers = {"Authorization": f"Bearer {token}"}
            return (await client.get("http://shop/stats/visits", headers=headers)).text

    assert [asyncio.run(get(token)) for token in ("right", "wrong")] == ["42", "a token is needed"]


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
