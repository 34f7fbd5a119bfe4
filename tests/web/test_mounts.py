"""Mounts and pins, through both kinds of middleware, with no server."""

import asyncio
import gc
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import fastapi
import httpx
import pytest

import hotplug

from support.common import declare_greet, hammering, plugin, saying, states, wait_until
from support.installs import Scratch
from support.operating import command

CLEANING = "import probe, hotplug\nhotplug.on_unload(lambda: probe.note('cleaned'))"
APPS = {
    "asgi": """
async def app(scope, receive, send):
    root = scope["root_path"]
    text = f"{TEXT} {root} {scope['path'].removeprefix(root)}"
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": text.encode()})
""",
    "wsgi": """
def app(environ, start_response):
    start_response("200 OK", [])
    yield f"{TEXT} {environ['SCRIPT_NAME']} {environ['PATH_INFO']}".encode("latin-1")
""",
}


def mounting(text, *prefixes, kind="wsgi"):
    calls = "".join(f"hotplug.mount({prefix!r}, app)\n" for prefix in prefixes)
    return f"import hotplug\nTEXT = {text!r}\n{APPS[kind]}{calls}"


def client(kind, answer=lambda: "program", root="", **options):
    """Return a function that gets a path from a program whose every page is `answer()`."""

    async def asgi(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": str(answer()).encode()})

    def wsgi(environ, start_response):
        start_response("200 OK", [])
        yield str(answer()).encode()

    middleware = getattr(hotplug, kind).Middleware({"asgi": asgi, "wsgi": wsgi}[kind], **options)

    async def get_asgi(path):
        transport = httpx.ASGITransport(middleware, root_path=root)
        reply = await transport.handle_async_request(httpx.Request("GET", f"http://test{path}"))
        return (await reply.aread()).decode()

    def get_wsgi(path):
        environ = {"REQUEST_METHOD": "GET", "SERVER_NAME": "test", "SERVER_PORT": "80"}
        environ |= {"SCRIPT_NAME": root, "PATH_INFO": path.encode().decode("latin-1")}
        environ |= {"wsgi.input": None, "wsgi.url_scheme": "http"}
        body = middleware(environ, lambda *_: None)
        try:
            return b"".join(body).decode()
        finally:
            body.close()

    return get_wsgi if kind == "wsgi" else lambda path: asyncio.run(get_asgi(root + path))


@pytest.fixture(params=list(APPS))
def kind(request):
    return request.param


@pytest.mark.parametrize("mounted", list(APPS))
def test_a_mount_answers_under_its_prefix_until_it_is_removed(host, kind, mounted):
    get = client(kind)
    host.write("a.py", mounting("one", "/stats/", "/stats/inner", "/café", kind=mounted))
    assert get("/stats/x") == "one /stats /x" and get("/stats") == "one /stats "
    assert get("/stats/inner/x") == "one /stats/inner /x" and get("/café/é") == "one /café /é"
    assert get("/statsx") == get("/") == get("/x/stats") == "program"
    assert client(kind, root="/shop")("/stats/x") == "one /shop/stats /x"
    assert plugin(host, "a").mounts == ["/café", "/stats", "/stats/inner"]
    host.write("a.py", mounting("two", "/stats", kind=mounted) + "1 / 0")
    assert get("/stats/x") == "one /stats /x"
    host.write("a.py", mounting("two", "/stats", kind=mounted))
    assert get("/stats/x") == "two /stats /x" and get("/café") == "program"
    wait_until(lambda: plugin(host, "a").lingering == 0)
    host.remove("a.py")
    assert get("/stats/x") == "program"


def test_no_request_meets_a_gap(host, kind):
    get = client(kind)
    host.write("a.py", mounting("same", "/a", kind=kind))
    with hammering(lambda: get("/a/"), threads=2) as seen:
        for number in range(25):
            host.write("a.py", mounting("same", "/a", kind=kind) + f"# {number}")
        (host.folder / "a.py").rename(host.folder / "b.py")
        host.sync()
    assert seen == {"'same /a /'"} and states(host) == {"b": "live"}


@pytest.mark.parametrize("prefix", ["/a/b", "/a", "/a/b/c"])
def test_an_overlap_is_a_conflict_until_the_other_plugin_goes(host, prefix):
    get = client("wsgi")
    host.write("z.py", mounting("z", "/a/b"))
    host.write("a.py", mounting("a", prefix))
    problem = plugin(host, "a").problem
    assert problem.reason == "conflict" and "the plugin z has mounted" in problem.message
    assert f"hotplug.mount('{prefix}', app)" in problem.detail
    host.write("a.py", mounting("A", prefix), sync=False)
    host.write("z.py", mounting("Z", "/a/b"))
    assert states(host) == {"a": "failed", "z": "live"} and get("/a/b/c").startswith("Z")
    host.remove("z.py")
    wait_until(lambda: get("/a/b/c").startswith("A"))


def test_two_plugins_swap_their_prefixes_in_one_commit(host):
    host.write("a.py", mounting("a", "/one"))
    host.write("b.py", mounting("b", "/two"))
    host.write("a.py", mounting("a", "/two"), sync=False)
    host.write("b.py", mounting("b", "/one"))
    assert client("wsgi")("/one") == "b /one " and states(host) == {"a": "live", "b": "live"}


@pytest.mark.parametrize(
    ("call", "reason", "text"),
    [
        ("mount('/', app)", "conflict", "would hide the whole application"),
        ("mount('/a', app); mount('/a/', app)", "conflict", "mounted twice"),
        ("mount('a', app)", "exception", "write '/a'"),
        ("mount('/a/{id}', app)", "exception", "not a plain path"),
        ("mount('/a//b', app)", "exception", "not a plain path"),
        ("mount(app, '/a')", "exception", "a path and then an application"),
        ("mount('/a', lambda: None)", "exception", "ASGI or WSGI application"),
        ("mount('/a', dict)", "exception", "ASGI or WSGI application"),
    ],
)
def test_a_bad_mount_is_a_bad_save(host, call, reason, text):
    host.write("a.py", mounting("a") + f"from hotplug import mount\n{call}")
    problem = plugin(host, "a").problem
    assert problem.reason == reason and text in problem.message and call in problem.detail


def test_mount_is_refused_outside_a_load():
    with pytest.raises(hotplug.UsageError, match="top-level code of a plugin"):
        hotplug.mount("/a", lambda environ, start_response: [])


def test_status_says_when_there_is_no_middleware(host, monkeypatch):
    for name in ("hotplug.asgi", "hotplug.wsgi"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    host.write("a.py", mounting("a", "/a"))
    assert "wrap the application" in plugin(host, "a").awaiting["/a"]


def test_a_mount_s_error_passes_with_a_note_and_is_counted(host, kind):
    host.write("a.py", mounting("a", "/a", kind=kind).replace("{TEXT}", "{1 / 0}"))
    with pytest.raises(ZeroDivisionError) as caught:
        client(kind)("/a")
    assert "raised in plugin a, generation 1" in caught.value.__notes__[0]
    assert plugin(host, "a").errors == 1


def test_a_mount_s_requests_are_counted_in_the_metrics(make_host, kind):
    host, get = make_host(metrics=True).start(), client(kind)
    host.write("a.py", mounting("a", "/a", kind=kind))
    assert {get("/a") for _ in range(3)} == {"a /a "}
    assert re.search(r'hotplug_calls_total\{.*"/a".*\} 3', command("metrics").stdout)


def test_links_have_the_prefix_where_the_program_is_itself_mounted(host):
    source = """
        import fastapi, hotplug
        hotplug.mount("/a", api := fastapi.FastAPI())

        @api.get("/link")
        def link(request: fastapi.Request):
            return request.url_for("link").path
    """
    host.write("a.py", source)
    site = fastapi.FastAPI()
    site.mount("/v1", hotplug.asgi.Middleware(fastapi.FastAPI()))
    browser = httpx.AsyncClient(transport=httpx.ASGITransport(site))
    assert asyncio.run(browser.get("http://test/v1/a/link")).json() == "/v1/a/link"


def test_a_flask_application_finds_the_templates_of_its_package(host):
    source = """
        import flask, hotplug
        app = flask.Flask(__name__)
        app.get("/page", endpoint="page")(lambda: flask.render_template("page.html", number={}))
        hotplug.mount("/a", app)
    """
    host.write("a/templates/page.html", "page {{ number }}", sync=False)
    for number in (1, 2):
        host.write("a/__init__.py", source.format(number))
        assert client("wsgi")("/a/page") == f"page {number}"
    wait_until(lambda: plugin(host, "a").lingering == 0)


def test_an_installed_plugin_mounts_and_is_upgraded(tmp_path, launch):
    env = Scratch(tmp_path, launch)
    env.serve()
    request = "hotplug.wsgi.Middleware(print)({'PATH_INFO': '/a'}, lambda *_: None)"
    for version in (1, 2):
        env.install({"acme/__init__.py": mounting(f"v{version}", "/a")}, version)
        assert env.plugins()["shiny"]["mounts"] == ["/a"]
        assert env.ask(f"next({request}).decode()") == f"v{version} /a "


def test_a_request_keeps_its_commit_and_then_lets_go(host, greet, probe, kind):
    def answer():
        before = greet()
        host.write("a.py", saying("two"))
        return before + greet() + probe.seen

    host.write("a.py", saying("one", CLEANING))
    assert client(kind, answer)("/") == "['one', 'one']"
    assert greet() == ["two"]
    wait_until(lambda: probe.seen == ["cleaned"])


@pytest.mark.parametrize("name", ["a.py", "new.py"])
def test_a_request_s_pin_lapses_before_any_clean_up(make_host, probe, logged, kind, name):
    host = make_host(drain_timeout=0.4).start()
    greet = declare_greet(host)
    host.write("a.py", saying("one", CLEANING))

    def has_lapsed():
        was_cleaned, answers = bool(probe.seen), greet()
        assert not (was_cleaned and "one" in answers)
        return "two" in answers

    def answer():
        host.write(name, saying("two"))
        return wait_until(has_lapsed)

    assert client(kind, answer)("/") == "True"
    assert not [line for line in logged if "has not returned" in line]


def test_wsgi_bodies_on_one_thread_each_have_their_own_pin(host, greet):
    def app(environ, start_response):
        try:
            while True:
                yield greet()[0].encode()
        finally:
            closed.append(greet())

    middleware, closed = hotplug.wsgi.Middleware(app), []
    host.write("a.py", saying("one"))
    first = middleware({}, None)
    host.write("a.py", saying("two"))
    second = middleware({}, None)
    host.write("a.py", saying("three"))
    assert [next(first), next(second), greet(), next(first)] == [b"one", b"two", ["three"], b"one"]
    first.close()
    assert closed == [["one"]]
    del second
    gc.collect()
    wait_until(lambda: plugin(host, "a").lingering == 0)


def test_wsgi_lists_files_and_lengths_reach_the_server():
    class Chunks(list):
        pass

    def passed(body):
        environ = {"wsgi.file_wrapper": types.SimpleNamespace}
        return hotplug.wsgi.Middleware(lambda *_: body)(environ, None)

    assert all(passed(body) is body for body in ([b"x"], types.SimpleNamespace()))
    assert len(passed(Chunks([b"x"]))) == 1 and not hasattr(passed(iter([])), "__len__")


def test_an_asgi_request_inherits_the_pin_of_a_middleware_but_not_of_another_request(host, greet):
    async def inner(scope, receive, send):
        seen.append(greet())

    async def outer(scope, receive, send):
        await asyncio.to_thread(host.write, "a.py", saying("two"))
        await nested(dict(scope), receive, send)
        await nested({"type": "http", "path": "/"}, receive, send)
        await nested({"type": "websocket", "path": "/"}, receive, send)
        seen.append(greet())

    nested, seen = hotplug.asgi.Middleware(inner), []
    host.write("a.py", saying("one"))
    asyncio.run(hotplug.asgi.Middleware(outer)({"type": "http", "path": "/"}, None, None))
    assert seen == [["one"], ["two"], ["two"], ["one"]]


def path_of(request):
    return request.get("path") or request["PATH_INFO"]


def test_a_key_keeps_its_requests_on_one_side_of_a_trial(make_host, kind):
    host = make_host(canary=0.5, auto_promote=False)
    greet = declare_greet(host)
    host.write("a.py", saying("old"))
    host.start().write("a.py", saying("new"))
    get = client(kind, greet, key=path_of)
    answers = [{get(f"/{user}") for _ in range(4)} for user in range(24)]
    assert all(len(each) == 1 for each in answers)
    assert set.union(*answers) == {"['old']", "['new']"}


def test_a_mount_that_raises_is_rejected_by_a_trial(make_host):
    host, get = make_host(canary=0.5), client("asgi")
    host.write("a.py", source := mounting("old", "/a", kind="asgi"))
    host.start().write("a.py", source.replace("{TEXT}", "{1 / 0}"))
    with hammering(lambda: get("/a")):
        assert wait_until(lambda: plugin(host, "a").problem).reason == "rejected"
    assert {get("/a") for _ in range(20)} == {"old /a "}


@pytest.mark.parametrize("key", [lambda request: request["user"], lambda request: object()])
def test_a_key_function_that_fails_costs_no_request(kind, key, logged):
    get = client(kind, key=key)
    assert get("/") == get("/") == "program"
    assert len([line for line in logged if "key function failed" in line]) == 1


def test_the_middleware_checks_its_arguments(kind):
    with pytest.raises(hotplug.UsageError, match="must be a function of the request"):
        client(kind, key="user")
    with pytest.raises(hotplug.UsageError, match=f"{kind.upper()} application"):
        getattr(hotplug, kind).Middleware("shop:api")


@pytest.mark.parametrize("route", ["def", "async def"])
def test_a_request_that_outlasts_the_drain_is_logged_with_its_line(
    make_host, probe, logged, kind, route
):
    probe.gate, wait = threading.Event(), "probe.gate.wait(30)"
    wait = wait if route == "def" else "await asyncio.to_thread(probe.gate.wait, 30)"
    source = f"""
        import asyncio, fastapi, hotplug, probe
        def make():
            api = fastapi.FastAPI()
            @api.get("/wait")
            {route} wait():
                probe.note(1)
                {wait}
                return 1
            return api
        hotplug.mount("/a", make())
    """
    host = make_host(drain_timeout=0.2).start()
    host.write("a.py", source)
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(client(kind), "/a/wait") for _ in range(2)]
        wait_until(lambda: len(probe.seen) == 2)
        host.reload("a")
        (report,) = wait_until(lambda: [each for each in logged if "still running" in each])
        assert host.health().ok
        probe.gate.set()
    assert "a.py:7 in wait" in report and "2 calls on generation 1 have not returned" in report
    assert [reply.result() for reply in replies] == ["1", "1"]
