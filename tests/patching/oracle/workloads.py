"""What the oracle observes of a package: the results of using it, and the code that it holds.

Run as a script, this prints what a fresh process observes.
"""

import hashlib
import inspect
import io
import json
import re
import signal
import sys
from types import CodeType, FunctionType


def use_click():
    import click
    from click.testing import CliRunner

    @click.group()
    @click.version_option("1.0")
    def shop():
        """Sell things."""

    @shop.command()
    @click.argument("item", type=click.Choice(["tea", "cake"]))
    @click.option("-n", "--count", type=click.IntRange(1, 9), default=1, show_default=True)
    @click.option("--gift/--no-gift", help="Wrap it. " * 12)
    @click.option("--name", prompt=True, envvar="ORACLE_NAME")
    def buy(item, count, gift, name):
        click.secho(f"{count} {item} {gift} {name}", fg="red", bold=True, color=True)

    for line in (
        "--help",
        "--version",
        "buy --help",
        "buy tea -n3",
        "buy te",
        "buy tea -n 0",
        "by",
    ):
        yield lambda line=line: CliRunner().invoke(shop, line, input="Ann\n").output


def use_flask():
    import flask

    app = flask.Flask("shop")
    app.secret_key, app.logger.disabled = "key", True
    part = flask.Blueprint("part", "shop", url_prefix="/part")
    part.add_url_rule("/<int:n>", "n", lambda n: {"n": n, "url": flask.url_for(".n", n=n)})
    part.add_url_rule("/page", "page", lambda: flask.render_template_string("{{ request.path }}"))
    part.add_url_rule("/away", "away", lambda: flask.redirect("/part/1"))
    part.add_url_rule("/fail", "fail", lambda: 1 / 0)
    part.add_url_rule("/note", "note", lambda: flask.flash("hi") or flask.get_flashed_messages())
    app.register_blueprint(part)

    def ask(method, path):
        reply = app.test_client().open(f"/part/{path}", method=method)
        return reply.status, reply.content_type, reply.location, reply.text

    for path in ("7", "page", "away", "fail", "note", "none"):
        yield lambda path=path: ask("GET", path)
    yield lambda: ask("POST", "7")


def use_rich():
    from rich import console, markdown, panel, pretty, rule, table, tree

    def show(thing):
        screen = console.Console(file=io.StringIO(), width=50, force_terminal=True, _environ={})
        screen.print(thing)
        return screen.file.getvalue()

    grid, branches = table.Table("item", "price", title="[bold]Shop"), tree.Tree("root")
    grid.add_row("[red]tea[/] and a long name that has to wrap round 日本", "4.00")
    branches.add("leaf").add("[italic on blue]deep")
    text = markdown.Markdown("# Title\n\n- *one*\n- `two`\n\n> quote")
    data = pretty.Pretty({"a": [1, 2.5, None], "b": ("x" * 30, "y" * 30)})
    for thing in (grid, branches, text, data, panel.Panel("hi", title="T"), rule.Rule("end")):
        yield lambda thing=thing: show(thing)


def attempt(call):
    try:
        result = repr(call())
    except Exception as error:
        result = repr(error)
    return re.sub(r"0x[0-9a-f]+", "0x", result)


def results_of(package):
    calls = []
    first = attempt(lambda: calls.extend(globals()[f"use_{package}"]()))
    return [first, *map(attempt, calls)]


def modules_of(package):
    return {name: m for name, m in list(sys.modules.items()) if name.split(".")[0] == package}


def code_of(package):
    """A digest of each function that a name leads to: instructions, lines and plain defaults."""
    found = {}

    def describe(value):
        if isinstance(value, CodeType):
            parts = value.co_names, value.co_varnames, list(value.co_lines())
            return value.co_code, parts, [describe(each) for each in value.co_consts]
        if isinstance(value, tuple | frozenset):
            return (list if isinstance(value, tuple) else sorted)(map(repr, map(describe, value)))
        return value if isinstance(value, str | bytes | int | float | None) else type(value)

    def visit(name, value, module):
        value = value.fget if isinstance(value, property) else value
        if isinstance(value, type):
            if f"{value.__module__}.{value.__qualname__}" == name:
                for attribute, member in vars(value).items():
                    visit(f"{name}.{attribute}", member, module)
        elif "__wrapped__" in dir(type(value)) or type(value) is FunctionType:
            function = inspect.unwrap(value)
            if type(function) is FunctionType and function.__code__.co_filename == module.__file__:
                keywords = tuple((function.__kwdefaults__ or {}).values())
                text = repr(describe((function.__code__, function.__defaults__, keywords)))
                found[name] = hashlib.sha256(text.encode()).hexdigest()[:12]
        elif isinstance(value, str | int | float) and name.rpartition(".")[2].isupper():
            found[name] = repr(value)

    for module_name, module in modules_of(package).items():
        for name, value in list(vars(module).items()):
            visit(f"{module_name}.{name}", value, module)
    return found


def observe(package):
    return {"results": results_of(package), "code": code_of(package)}


if __name__ == "__main__":
    signal.alarm(20)  # An edit may have made a loop endless.
    print(json.dumps(observe(sys.argv[1])))
