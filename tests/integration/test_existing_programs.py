"""Stock Datasette, python-lsp-server and Flask under `hotplug serve`, with no change to them."""

import json
import os
import queue
import re
import shutil
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import pytest

from support.common import DEADLINE, HOTPLUG, ROOT, free_port, hammering, run, wait_until, write
from support.published import fetch

START = 90
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def example(name):
    """The manual's code block that begins with this file name."""
    manual = (ROOT / "docs/existing-programs.md").read_text(encoding="utf-8")
    return re.search(rf"```python\n(# {re.escape(name)}\n.*?)```", manual, re.DOTALL)[1]


def get(port, path):
    try:
        with _direct.open(f"http://127.0.0.1:{port}{path}", timeout=DEADLINE) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def wait_for_server(app, port):
    def answers():
        try:
            return get(port, "/")
        except OSError:
            assert app.popen.poll() is None, app.explain()

    wait_until(answers, START, app.explain)


def status_of(folder, name):
    (host,) = json.loads(run("status", "--json", cwd=folder).stdout)["hosts"]
    return next(each for each in host["plugins"] if each["name"] == name)


@pytest.fixture
def datasette(tmp_path, launch):
    def start(*options, env=None):
        port = free_port()
        (tmp_path / "plugins").mkdir(exist_ok=True)
        own = ["serve", "--memory", "--port", port]
        app = launch("serve", "--adopt", "datasette", *options, "datasette", "--", *own, env=env)
        wait_for_server(app, port)
        return app, port

    return start


def listed(port):
    return {each["name"]: each for each in json.loads(get(port, "/-/plugins.json")[1])}


@pytest.mark.long
def test_a_datasette_plugin_is_added_edited_and_removed(tmp_path, datasette):
    app, port = datasette()

    def shows(text):
        wait_until(
            lambda: text in get(port, "/_memory?sql=select+'he'||'llo'")[1], explain=app.explain
        )

    source = example("plugins/shout.py")
    path = write(tmp_path / "plugins/shout.py", source)
    shows(">HELLO<")
    assert listed(port)["hotplug_plugins.shout"]["hooks"] == ["render_cell"]
    write(path, source.replace("upper", "title") + "@hookimpl\ndef startup(datasette): ...\n")
    shows(">Hello<")
    status = status_of(tmp_path, "shout")
    assert (status["hooks"], status["uncalled"]) == (["render_cell", "startup"], ["startup"])
    assert re.search(r"not called.*startup", run("status", cwd=tmp_path).stdout)
    path.unlink()
    shows(">hello<")
    assert listed(port) == {}


@pytest.mark.long
def test_no_request_gets_past_a_datasette_guard_in_200_swaps(tmp_path, datasette):
    guard = (
        "from datasette import hookimpl\n@hookimpl\ndef permission_allowed(action):\n"
        "    return False if action == 'view-database' else None\n"
    )
    broken = ["def (", guard + "1 / 0", guard.replace("(action)", "(acton)")]
    path = write(tmp_path / "plugins/deny.py", guard)
    app, port = datasette()

    def ask():
        return get(port, "/_memory.json")[0], listed(port)["hotplug_plugins.deny"]["hooks"]

    with hammering(ask, threads=3) as seen:
        for number in range(2, 202):
            if number % 5 == 0:
                write(path, f"# {number}\n{broken[number % 3]}")
                app.logs(f"generation {number - 1} keeps serving")
            write(path, f"# {number}\n{guard}")
            app.logs(f"generation {number} is live")
    assert seen == {"(403, ['permission_allowed'])"}
    assert "Traceback" not in app.stderr


@pytest.mark.slow
def test_a_published_datasette_plugin_joins_when_installed_and_is_never_doubled(
    tmp_path, datasette
):
    site = tmp_path / "site"
    site.mkdir()
    env = {"PYTHONPATH": str(site)}
    cell = "/_memory?sql=select+json_object('a',1)"
    app, port = datasette("--group", "datasette", env=env)
    assert "<pre" not in get(port, cell)[1].partition("<tbody>")[2]
    install = ["-m", "pip", "install", "--no-deps", "--target", site, "datasette-pretty-json"]
    subprocess.run([sys.executable, *install], check=True, capture_output=True)
    wait_until(lambda: "<pre" in get(port, cell)[1].partition("<tbody>")[2], explain=app.explain)
    joined = json.loads(get(port, "/-/plugins.json")[1])
    assert [(each["name"], each["hooks"]) for each in joined] == [
        ("datasette-pretty-json", ["render_cell"])
    ]
    app.end()

    app, port = datasette("--group", "datasette", env=env)
    assert json.loads(get(port, "/-/plugins.json")[1]) == joined
    assert status_of(tmp_path, "pretty_json")["state"] == "live"


@pytest.mark.slow
@pytest.mark.parametrize("is_running", [False, True])
def test_a_published_datasette_plugin_in_the_folder_serves_its_files(
    tmp_path, datasette, is_running
):
    site = fetch(tmp_path / "site", "datasette-cluster-map")
    package = site / "datasette_cluster_map"
    started = datasette() if is_running else None
    shutil.copytree(package, tmp_path / "plugins" / package.name)
    app, port = started or datasette()
    page = "/_memory?sql=select+1+as+latitude,2+as+longitude"
    link = wait_until(
        lambda: re.search(r'src="(/-/static-plugins/[^"]+)"', get(port, page)[1]),
        explain=app.explain,
    )
    script = (package / "static/datasette-cluster-map.js").read_text(encoding="utf-8")
    wait_until(lambda: get(port, link[1]) == (200, script), explain=app.explain)


@pytest.mark.long
@pytest.mark.parametrize("is_running", [False, True])
def test_datasette_follows_a_plugins_static_files_and_templates(tmp_path, datasette, is_running):
    package = tmp_path / "plugins/datasette_shop"
    started = datasette() if is_running else None
    write(package / "__init__.py", example("plugins/shout.py"))
    write(package / "static/shop.css", "p {}")
    write(package / "templates/index.html", "our shop")
    write(package / "templates/pages/item/{name}.html", "item {{ name }}")
    app, port = started or datasette()
    paths = ["/-/static-plugins/datasette-shop/shop.css", "/", "/item/tea"]
    wanted = ["p {}", "our shop", "item tea"]
    wait_until(lambda: [get(port, path)[1] for path in paths] == wanted, explain=app.explain)
    assert run("disable", "datasette_shop", cwd=tmp_path).returncode == 0
    unknown = get(port, "/-/static-plugins/datasette-none/shop.css")[0]
    assert unknown != 200
    assert [get(port, path)[0] for path in paths] == [unknown, 200, 404]
    assert get(port, "/")[1] != "our shop"


@pytest.mark.long
def test_a_route_that_datasette_keeps_from_its_start_makes_the_plugin_stale(tmp_path, datasette):
    source = (
        "from datasette import Response, hookimpl\n@hookimpl\ndef register_routes():\n"
        "    return [('^/hi$', lambda: Response.text('one'))]\n"
    )
    path = write(tmp_path / "plugins/hi.py", source)
    app, port = datasette()
    assert (get(port, "/hi")[1], status_of(tmp_path, "hi")["state"]) == ("one", "live")
    write(path, source.replace("one", "two"))
    app.logs("hi: datasette calls register_routes only as it sets itself up")
    status = status_of(tmp_path, "hi")
    assert (status["state"], status["problem"]["reason"]) == ("stale", "restart-needed")
    assert run("health", cwd=tmp_path).returncode != 0


class Editor:
    """A client of a language server that speaks on its standard streams."""

    def __init__(self, server):
        self._server, self._replies, self._count = server, queue.SimpleQueue(), 0
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        length = 0
        for line in self._server.stdout:
            if line.startswith(b"Content-Length"):
                length = int(line.split()[1])
            elif not line.strip() and "id" in (
                reply := json.loads(self._server.stdout.read(length))
            ):
                self._replies.put(reply)

    def ask(self, method, **params):
        self._count += 1
        body = json.dumps({"jsonrpc": "2.0", "id": self._count, "method": method, "params": params})
        self._server.stdin.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        self._server.stdin.flush()
        return self._replies.get(timeout=START)["result"]


@pytest.mark.long
@pytest.mark.process
def test_python_lsp_server_which_makes_a_subclass_inside_a_function(tmp_path):
    source = example("plugins/hover.py")
    path = write(tmp_path / "plugins/hover.py", source)
    document = {"uri": write(tmp_path / "notes.py", "\n\n").as_uri()}
    command = [*HOTPLUG, "serve", "--adopt", "pylsp", "pylsp"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    with subprocess.Popen(command, cwd=tmp_path, env=env, **pipes) as server:
        editor = Editor(server)

        def hover():
            position = {"line": 1, "character": 0}
            return editor.ask("textDocument/hover", textDocument=document, position=position)[
                "contents"
            ]

        try:
            editor.ask("initialize", rootUri=tmp_path.as_uri(), capabilities={})
            assert hover() == "You are on line 2"
            write(path, source.replace("You are on", "This is"))
            wait_until(lambda: hover() == "This is line 2")
            path.unlink()
            wait_until(lambda: hover() == "")
        finally:
            server.kill()
            editor.reader.join(DEADLINE)


def test_a_flask_view_is_wrapped_rewrapped_and_restored_under_load(tmp_path, launch):
    write(tmp_path / "shop.py", example("shop.py"))
    source, path, port = example("plugins/sale.py"), tmp_path / "plugins/sale.py", free_port()
    path.parent.mkdir()
    app = launch("serve", "-m", "flask", "--", "--app", "shop", "run", "--port", port)
    wait_for_server(app, port)

    def price():
        code, text = get(port, "/price/tea")
        return code, json.loads(text)["cents"]

    def comes_to(cents):
        wait_until(lambda: price() == (200, cents), explain=app.explain)

    with hammering(price, threads=3) as whole:
        write(path, source)
        comes_to(360)
        with hammering(price) as while_wrapped:
            for factor, cents in [("0.5", 200), ("0.9", 360)] * 10:
                write(path, source.replace("0.9", factor))
                comes_to(cents)
        path.unlink()
        comes_to(400)
    assert while_wrapped <= {"(200, 360)", "(200, 200)"}
    assert whole <= while_wrapped | {"(200, 400)", "(200, 360)", "(200, 200)"}
