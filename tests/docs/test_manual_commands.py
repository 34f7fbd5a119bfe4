"""The manual's command lines, run by a shell just as they are written."""

import json
import os
import re
import shutil

import pytest

from support.common import ROOT, free_port, run, wait_until, write
from support.manual import PAGES, PATH, README, block_with, blocks, files
from support.trust import needs_age, needs_ssh_keygen

SHELL = ["bash", "-e", "-c"]
CART = """

class Cart:
    def total(self, rate):
        return greet("cart")
"""
ONCE = "import hotplug\n@hotplug.hookpoint\ndef greet(name): ...\ndef main(): print(greet('world'))"
ASKING = {
    "hotplug status": "hello",
    "hotplug rollback hello": "rolled back",
    "hotplug profile -d 5": "wrote profile.html",
    "hotplug profile -d 6": "wrote profile.html",
    "hotplug profile --using threads -d 3 --set above=2": "wrote threads.json",
    "hotplug trace app:greet": "called from app.py",
    "hotplug trace app:Cart.total -n 1 --args": "rate=2",
    "hotplug stacks --locals": "thread MainThread",
    "hotplug profile --mode tasks -d 3": "task-seconds",
    "hotplug top": "greet       hello",
    "hotplug metrics": 'hotplug_plugin_state{plugin="hello",state="live"} 1.0',
    "hotplug memory -d 3": "still in use",
    "hotplug check app:main": "hello",
}
"""For the README's program: each line, and something that it prints."""
SERVERS = {
    "hotplug serve -m gunicorn -- app:api --workers 4": "def api(environ, respond): ...",
    "hotplug serve -m uvicorn -- app:api --workers 4": "async def api(scope, receive, send): ...",
}
RECORD = "hotplug record -o out -f html -f chrome train.py -- --epochs 2"
MERGE = "hotplug merge rank0 rank1 torch-trace.json.gz -o all.json"
TUNE = "hotplug tune multiply"
FLASK = "hotplug serve -m flask -- --app shop run"
ELSEWHERE = {
    "hotplug serve app:main --canary 10%": "docs/test_examples.py",
    "hotplug dev shop.py": "patching/test_everyday_guide.py",
    "hotplug serve shop.py --patch .": "patching/test_everyday_guide.py",
    "hotplug dev -m uvicorn -- app:api": "patching/test_patching_frameworks.py",
    "hotplug dev -m flask -- --app app run": "patching/test_patching_frameworks.py",
    "hotplug dev manage.py -- runserver --noreload": "patching/test_patching_frameworks.py",
    "hotplug serve app:main": "docs/test_manual.py",
    "hotplug attach 4242 -p fixes --hold-on-error": "rescue/test_attach.py",
    "hotplug detach 4242": "rescue/test_attach.py",
    "hotplug serve app:main --state-dir state": "persistence/test_processes.py",
    "hotplug history fraud": "state/test_history.py",
    "hotplug rollback fraud --to 3bbc": "state/test_history.py",
    "hotplug serve shop:main": "docs/test_guides.py",
    "hotplug serve shop:main --canary 10%": "docs/test_guides.py",
    "hotplug rollback fraud": "docs/test_guides.py",
    "hotplug trace shop:check -n 1": "docs/test_guides.py",
    "hotplug reload --wait": "docs/test_guides.py",
    "hotplug events": "docs/test_guides.py",
    "hotplug status --on ssh:web1,web2,web3": "fleet/test_ssh.py",
    "hotplug rollback hello --on ssh:web1,web2,web3": "fleet/test_ssh.py",
    "hotplug rollback fraud --on ssh:web1,web2,web3": "fleet/test_ssh.py",
    "hotplug reload --on ssh:web1,web2,web3 --batch 1": "fleet/test_staged_release.py",
    "hotplug health": "metrics/test_health.py",
    "hotplug metrics --listen 127.0.0.1:9464": "metrics/test_prometheus.py",
    "hotplug serve train.py": "instruments/test_profile_torch.py",
    "hotplug profile --using torch": "instruments/test_profile_torch.py",
    "hotplug serve -m celery -- -A tasks worker": "integration/test_servers.py",
    "hotplug serve --adopt datasette datasette -- serve --memory": (
        "integration/test_existing_programs.py"
    ),
    "hotplug serve --adopt datasette --group datasette datasette -- serve --memory": (
        "integration/test_existing_programs.py"
    ),
}
"""Lines whose programs have tests of their own, which add a port, a broker or a duration."""


def shell(line, folder):
    done = run(line, command=SHELL, cwd=folder, env=PATH)
    assert done.returncode == 0, done.stderr
    return done.stdout


def processes(folder):
    done = run("status", "--json", cwd=folder)
    return json.loads(done.stdout)["hosts"] if done.returncode == 0 else []


@pytest.fixture
def terminal(launch):
    return lambda line, **env: launch(f"exec {line}", command=SHELL, env=PATH | env)


@pytest.fixture
def hello(tmp_path):
    write(tmp_path / "app.py", ONCE)
    return write(tmp_path / "plugins/hello.py", files(README)["plugins/hello.py"])


def test_every_line_is_run():
    code = "".join(code for page in PAGES for _, code in blocks(page))
    lines = re.findall(r"^(?:\$ )?(hotplug [a-z][^\[\n]*?)(?: +#.*)?$", code, re.M)
    recipes = "".join(block_with("security.md", text) for text in ("hotplug sign", "age -e"))
    known = {*ASKING, *SERVERS, RECORD, MERGE, TUNE, FLASK, *ELSEWHERE}
    assert {line for line in lines if line not in recipes} == known
    assert all((ROOT / "tests" / file).exists() for file in ELSEWHERE.values())


@pytest.mark.long
@pytest.mark.parametrize("line", ASKING)
def test_asking_a_running_program(line, hello, terminal, tmp_path):
    app = files(README)["app.py"].replace("time.sleep(1)", "Cart().total(2); time.sleep(0.01)")
    write(tmp_path / "app.py", app + CART)
    threads = files(ROOT / "docs/instruments.md")["plugins/threads.py"]
    write(tmp_path / "plugins/threads.py", threads)
    served = terminal("hotplug serve app:main")
    served.prints("hello world")
    write(hello, hello.read_text().replace('"hello', '"bonjour'))
    served.prints("bonjour world")
    assert ASKING[line] in shell(line, tmp_path)


@pytest.mark.parametrize("line", SERVERS)
@pytest.mark.long
def test_serving_with_workers(line, hello, terminal, tmp_path):
    write(tmp_path / "app.py", f"{ONCE}\n{SERVERS[line]}")
    port = free_port()
    options = f"--bind 127.0.0.1:{port} --no-control-socket"
    served = terminal(line, GUNICORN_CMD_ARGS=options, UVICORN_PORT=str(port))
    hosts = wait_until(lambda: (found := processes(tmp_path))[4:] and found, 120, served.explain)
    assert [host["plugins"][0]["state"] for host in hosts] == ["live"] * 5


def test_serving_flask(terminal, tmp_path):
    for name in ("shop.py", "plugins/sale.py"):
        write(tmp_path / name, files(ROOT / "docs/existing-programs.md")[name])
    terminal(FLASK, FLASK_RUN_PORT=str(free_port())).logs("Running on")
    assert processes(tmp_path)[0]["plugins"][0]["wraps"] == ["shop:price"]


@pytest.mark.process
def test_recording_and_merging(tmp_path):
    write(tmp_path / "train.py", "import sys, time\ntime.sleep(0.2)\nprint(sys.argv[1:])")
    assert shell(RECORD, tmp_path) == "['--epochs', '2']\n"
    assert {"profile.html", "profile.trace.json"} <= set(os.listdir(tmp_path / "out"))
    copies = "cp -r out rank0; cp -r out rank1; gzip <out/profile.trace.json >torch-trace.json.gz"
    assert "from 3 traces" in shell(f"{copies}; {MERGE}", tmp_path)


@pytest.mark.long
def test_tuning_the_matrix_example(terminal, tmp_path):
    shutil.copytree(ROOT / "examples/matrix", tmp_path, dirs_exist_ok=True)
    terminal("hotplug serve app:main", XDG_CACHE_HOME=str(tmp_path / "cache")).prints("µs")
    assert "with_numpy" in shell(TUNE, tmp_path)


@pytest.mark.process
@needs_ssh_keygen
def test_signing(hello, tmp_path):
    recipe = block_with("security.md", "hotplug sign").replace("ed25519", "ed25519 -q -N ''")
    assert shell(recipe, tmp_path).endswith("['hello world']\n")
    source = hello.read_text().replace('"hello', '"{WORD}')
    write(hello, f"{source}\nimport hotplug\nWORD = hotplug.config()['word']")
    write(hello.with_suffix(".toml"), "word = 'bonjour'")
    shell(block_with("security.md", "sha256sum"), tmp_path)
    assert shell(recipe.splitlines()[-1], tmp_path) == "['bonjour world']\n"


@pytest.mark.process
@needs_age
def test_encrypting(hello, tmp_path):
    hello.rename(tmp_path / "pricing.py")
    _, after_the_install = block_with("security.md", "age -e").split("\n", 1)
    assert shell(after_the_install, tmp_path) == "['hello world']\n"


@pytest.mark.process
def test_completion(tmp_path):
    line = block_with("operating.md", "_HOTPLUG_COMPLETE")
    assert "_hotplug_completion hotplug" in shell(f"{line}complete -p hotplug", tmp_path)
