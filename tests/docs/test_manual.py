"""The README and docs: their examples run, their links lead somewhere, and nothing is left out."""

import dataclasses
import importlib
import inspect
import logging
import os
import re
import shlex
import sys
import typing

import click
import pytest

import hotplug
from hotplug.cli.main import commands as cli

from support.common import ROOT, run, states, wait_until, write
from support.manual import BLOCK, PAGES, PATH, README, block_with, blocks, file_name, files

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def transcripts():
    """Each console block that comes straight after some files, with those files."""
    for page in PAGES:
        above = {}
        for language, code in blocks(page):
            if above and language == "console" and len(lines := code.splitlines()) > 1:
                yield pytest.param(above, lines, id=f"{page.stem}: {lines[0]}")
            above = above | {file_name(code): code} if file_name(code) else {}


def commands(group=cli, above="hotplug"):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        is_group = isinstance(command, click.Group)
        yield from (
            commands(command, f"{above} {name}") if is_group else [(f"{above} {name}", command)]
        )


def flags(command):
    options = [param for param in command.params if isinstance(param, click.Option)]
    return {flag for option in options for flag in option.opts + option.secondary_opts}


def test_the_first_screen(launch, tmp_path):
    sources = files(README)
    write(tmp_path / "app.py", sources["app.py"].replace("sleep(1)", "sleep(0.02)"))
    hello = write(tmp_path / "plugins/hello.py", sources["plugins/hello.py"])
    served = launch("serve", "app:main")
    served.prints("hello world")
    write(hello, hello.read_text().replace('"hello', '"bonjour'))
    served.prints("bonjour world")
    write(hello, hello.read_text() + "RATE = 1 / 0\n")
    served.logs("ZeroDivisionError")
    printed = len(served.out)
    wait_until(lambda: len(served.out) > printed + 1)
    shown = next(code for _, code in blocks(README) if code.startswith("hotplug:")).splitlines()
    assert served.err == [line for line in shown if line[0] != "["]
    assert set(served.out) == {line for line in shown if line[0] == "["}
    hello.unlink()
    served.prints("[]")
    served.logs("hotplug: hello: unloaded")


@pytest.mark.long
@pytest.mark.process
@pytest.mark.parametrize(("sources", "lines"), list(transcripts()))
def test_transcripts(sources, lines, tmp_path):
    for name, code in sources.items():
        write(tmp_path / name, code)
    done = run(cwd=tmp_path, env=PATH, command=shlex.split(lines[0].removeprefix("$ ")))
    assert done.returncode == 0, done.stderr
    assert "\n".join(lines[1:]) in done.stdout


def test_the_instrument(host):
    host.write("threads.py", files(ROOT / "docs/instruments.md")["plugins/threads.py"])
    with host.attach("threads", count=1) as attachment:
        assert re.fullmatch(r"\d+ threads", next(iter(attachment)))
    assert attachment.result["most"] > 1


def test_the_wrapped_flask_view(host, tmp_path, monkeypatch):
    sources = files(ROOT / "docs/existing-programs.md")
    write(tmp_path / "shop.py", sources["shop.py"])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "shop", raising=False)
    client = __import__("shop").app.test_client()
    try:
        host.write("sale.py", sources["plugins/sale.py"])
        assert client.get("/price/tea").json["cents"] == 360
        host.remove("sale.py")
        assert client.get("/price/tea").json["cents"] == 400
    finally:
        del sys.modules["shop"]


def test_the_tuned_hook_point(host):
    names = {"hotplug": host, "slow_but_right": lambda a, b: [x * y for x in a for y in b]}
    exec(block_with("tuning.md", "workload=lambda"), names)
    strategy = block_with("tuning.md", "@hotplug.variants").replace(": ...", ": return 'wrong'")
    host.write("tiled.py", f"import hotplug\n{strategy}")
    names |= {"host": host, "a": [1], "b": [2], "c": [1, 2], "d": [3]}
    exec(block_with("tuning.md", "host.tune("), names)
    assert {record.strategy for record in names["tuning"].winners.values()} == {"default"}
    assert len(names["tuning"].dropped) == 6


def test_the_recorder(capsys):
    exec(code := block_with("tuning.md", "hotplug.Recorder("), {"hotplug": hotplug})
    assert code.rpartition("# ")[2].strip() in capsys.readouterr().out


def test_the_profile_that_is_made_by_hand():
    exec(block_with("instruments.md", "hotplug.Profile("), names := {"hotplug": hotplug})
    assert names["profile"].seconds == 0.25


def test_the_spans():
    names = {"hotplug": hotplug, "model": len, "tokens": "abc"}
    exec(block_with("profiling.md", "hotplug.span("), names)
    assert names["scores"] == 3 and inspect.iscoroutinefunction(names["handle"])


def test_attaching_from_python(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = block_with("instruments.md", "do_the_work").replace("hotplug.start()", "given")
    exec(code, {"given": host, "do_the_work": lambda: sum(range(10**6))})
    assert {"profile.html", "profile.speedscope.json"} <= set(os.listdir("out"))


@pytest.mark.long
def test_the_inspecting_instruments_from_python(host, tmp_path, monkeypatch, capsys):
    write(tmp_path / "shop/pricing.py", "import time\ndef total(): time.sleep(0.01)")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        names = {"host": host, "checkout": importlib.import_module("shop.pricing").total}
        exec(block_with("tracing.md", "host.attach("), names)
    finally:
        del sys.modules["shop"], sys.modules["shop.pricing"]
    assert float(capsys.readouterr().out.split()[0]) >= 10
    assert names["snapshots"] and names["threads"] and names["growth"]["seconds"] >= 2


def test_the_configured_plugin(host, monkeypatch, logged):
    check = host.hookpoint(name="check")(lambda amount, country: None)
    monkeypatch.setenv("FRAUD_KEY", "sk-3f9a1c7e")
    monkeypatch.chdir(host.folder.parent)
    settings = block_with("configuration.md", "# plugins/fraud.toml")
    host.write("fraud.toml", settings)
    host.write("countries.csv", "KP")
    host.write("fraud.py", files(ROOT / "docs/configuration.md")["plugins/fraud.py"])
    assert [check(900, "FR"), check(901, "FR"), check(1, "KP")] == [[False], [True], [True]]
    host.write("fraud.toml", settings.replace("900", '"900"'))
    shown = block_with("configuration.md", "reload failed").replace("generation 3", "generation 1")
    wait_until(lambda: shown.strip() in logged, explain=lambda: logged)
    host.write("pages.py", block_with("configuration.md", "data = ["))
    host.write("models/small/a.onnx", "")
    assert host.status().plugin("pages").generation == 2


def test_the_registered_handler_and_the_job(host, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sources, shop = files(ROOT / "docs/plugins.md"), logging.getLogger("shop")
    host.write("audit.py", sources["plugins/audit.py"])
    host.reload("audit")
    wait_until(lambda: len(shop.handlers) == 1)
    host.remove("audit.py")
    wait_until(lambda: not shop.handlers)
    host.write("heartbeat.py", sources["plugins/heartbeat.py"].replace("(5)", "(0.01)"))
    wait_until(lambda: "still here" in capsys.readouterr().out)


def test_the_wrapper_and_the_pinned_calls(host):
    price = host.hookpoint(name="price", firstresult=True)(lambda item: 10.0)
    host.write("vat.py", f"from hotplug import hookimpl\n{block_with('hooks.md', 'wrapper=True')}")
    exec(block_with("hooks.md", "pinned()"), names := {"hotplug": hotplug, "price": price})
    assert names["total"] == 24


def test_the_block_of_needs(host):
    host.write("needy.py", block_with("plugins.md", "# /// script"))
    wait_until(lambda: states(host) == {"needy": "waiting"})


@each_page
def test_every_python_block_compiles_and_uses_real_names(page):
    for language, code in blocks(page):
        if language == "python":
            compile(code, page.name, "exec")
            used = set(re.findall(r"\bhotplug\.(\w+)", code))
            assert used <= {*hotplug.__all__, "asgi", "ray", "wsgi"}


@each_page
def test_every_command_line_has_real_flags(page):
    known = dict(commands())
    for _, code in blocks(page):
        for line in re.findall(r"^(?:\$ )?(hotplug [a-z].*?)(?: -- .*|\s+#.*)?$", code, re.M):
            [command] = [each for name, each in known.items() if f"{line} ".startswith(f"{name} ")]
            assert set(re.findall(r" (--?[a-z][a-z-]*)", line)) <= flags(command), line


@each_page
def test_every_command_in_the_text_has_real_flags(page):
    known = dict(commands()) | {"hotplug cache": cli.get_command(None, "cache")}
    for line in re.findall(
        r"`(hotplug [a-z][^`]*?)(?: -- [^`]*)?`", BLOCK.sub("", page.read_text())
    ):
        line = " ".join(line.split())
        command = next(each for name, each in known.items() if f"{line} ".startswith(f"{name} "))
        assert set(re.findall(r" (--?[a-z][a-z-]*)", line)) <= flags(command) | {"--help"}, line


@each_page
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.M)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, file


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()
    ] == []


def test_the_public_names():
    assert " ".join(hotplug.__all__) == (
        "Attachment Event Frame Host HostStatus HotplugError Instrument PluginStatus Problem "
        "Profile Recorder Secret Session UsageError around background config hookimpl hookpoint "
        "implements keep mount on_unload pinned read_bytes read_text register retry_on_save span "
        "start variants while_live"
    )
    assert all(inspect.getdoc(getattr(hotplug, name)) for name in hotplug.__all__)


def test_the_reference_has_every_name_and_field():
    reports = (hotplug.HostStatus, hotplug.PluginStatus)
    names = [
        *hotplug.__all__,
        *(name for name in dir(hotplug.Host()) if name[0] != "_"),
        *(field.name for report in reports for field in dataclasses.fields(report)),
        *hotplug.Problem._fields,
        *hotplug.Event._fields,
        *typing.get_args(typing.get_type_hints(hotplug.Problem)["reason"]),
        *typing.get_args(typing.get_type_hints(hotplug.Event)["kind"]),
        *(f"hotplug {name}" for name in cli.list_commands(None)),
    ]
    text = (ROOT / "docs/reference.md").read_text()
    assert [name for name in names if not re.search(f"`{name}[`( ]", text)] == []


def test_the_manual_has_every_setting_and_flag():
    table = (ROOT / "docs/serve.md").read_text()
    assert [name for name in hotplug.Host().settings._fields if f"| `{name}` |" not in table] == []
    text = "".join(page.read_text() for page in PAGES)
    for name, command in commands():
        assert "Example" in command.help + (command.epilog or ""), name
        for option in command.params:
            if isinstance(option, click.Option) and not option.hidden:
                spellings = "|".join(option.opts + option.secondary_opts)
                assert re.search(rf"[` ]({spellings})[` ,\]]", text), (name, spellings)
