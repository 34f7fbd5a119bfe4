"""What the commands and the log say about a plugin's configuration and data."""

import json

import pytest

from support.common import answering, plugin, stays, wait_until, write
from support.configuration import configured, declaring, reading
from support.operating import command, hosts

CLASSES = """
@dataclass
class Window:
    seconds: float = 1.5
@dataclass
class Limits:
    api_key: hotplug.Secret
    window: Window
    countries: frozenset[str] = frozenset()
    note: str | None = None
    hidden: int = field(default=0, repr=False)
"""


def warnings(name="fraud"):
    return hosts(name)[0]["plugins"][0]["warnings"]


def test_status_shows_the_configuration_that_serves(host, monkeypatch):
    monkeypatch.setenv("FRAUD_KEY", "sk-3f9a1c7e")
    host.write("fraud.toml", "api_key.env = 'FRAUD_KEY'\ncountries = ['b', 'a']")
    host.write("fraud.py", configured("1", CLASSES))
    host.write("fraud.toml", "countries = 3")
    lines = [line.strip() for line in command("status", "fraud").stdout.splitlines()]
    assert lines[lines.index("config:") + 1 :][:5] == [
        'api_key = { env = "FRAUD_KEY" }',
        "window.seconds = 1.5",
        'countries = ["a", "b"]',
        "note = (not set)",
    ]
    assert "config:" not in command("status").stdout
    assert hosts("fraud")[0]["plugins"][0]["config"]["window"] == {"seconds": 1.5}


def test_a_plugin_that_reads_no_configuration_shows_none(host):
    host.write("words.txt", "one")
    host.write("fraud.py", reading())
    assert plugin(host, "fraud").config is None


def test_any_table_is_shown_as_short_plain_json(host):
    values = f"a = inf\nb = 2024-02-01\nc = {list(range(500))}\nd = '{'x' * 5000}'"
    host.write("fraud.toml", values + '\n"e\\u001b[2J" = "\\u001b[2J\\u009b"')
    host.write("fraud.py", answering("1", "import hotplug\nhotplug.config()"))
    config = json.loads(json.dumps(plugin(host, "fraud").config, allow_nan=False))
    assert (config["a"], config["b"], config["c"][-1]) == ("inf", "2024-02-01", "and 400 more")
    text = command("status", "fraud").stdout
    assert len(text) < 2500 and not {"\x1b", "\x9b"} & set(text)


def test_a_changed_file_that_is_declared_neither_way_is_named(watching):
    host, _ = watching
    names = ["templates/a.html", "words.txt", "deep/table.csv", "same.csv"]
    for name in names:
        host.write(f"fraud/{name}", "one", sync=False)
    host.write("fraud/__init__.py", declaring("templates") + reading())
    assert warnings() == []
    for name in [*names[:2], ".hidden", "words.txt~"]:
        host.write(f"fraud/{name}", "two")
    assert warnings() == []
    generation = plugin(host, "fraud").generation
    write(host.folder / "fraud/deep/table.csv", "two")
    stays(lambda: plugin(host, "fraud").generation == generation, 0.2)
    [warning] = warnings()
    assert warning.count("fraud/") == 1
    assert "fraud/deep/table.csv changed, which reloads nothing" in warning
    assert "table.csv" in command("status", "fraud").stdout
    host.reload("fraud")
    assert warnings() == []


@pytest.mark.parametrize("name", ["My-Rule.TOML", "my_rule.toml.txt", "my_rule/config.toml"])
def test_a_configuration_file_in_the_wrong_place_is_named(host, name):
    path = host.write(name, "max_amount = 1", sync=False)
    host.write("other.toml", "", sync=False)
    host.write("my_rule/__init__.py", configured())
    [warning] = warnings("my_rule")
    assert f"{name} is not read, so the defaults apply" in warning
    assert warning.endswith(f"move it to {host.folder}/my_rule.toml")
    path.rename(host.folder / "my_rule.toml")
    host.sync()
    assert warnings("my_rule") == []


def test_a_broken_link_in_place_of_the_configuration_is_named(host):
    (host.folder / "fraud.toml").symlink_to("elsewhere/fraud.toml")
    host.write("fraud.py", configured())
    assert "fraud.toml is a link to no file" in warnings()[0]


def test_a_pattern_that_matches_nothing_is_named(host):
    host.write("templates/a.html", "one")
    host.write("fraud.py", declaring("templates", "modles/*"))
    assert warnings() == [f"{host.folder}/modles/* is listed under `data`, and matches no file"]


def test_a_rollback_says_that_it_cannot_take_declared_files_back(host, greet, logged):
    host.write("templates/a.html", "one")
    host.write("fraud.py", declaring("templates/*", result="1, TEXT"))
    host.write("templates/a.html", "two", sync=False)
    host.write("fraud.py", declaring("templates/*", result="2, TEXT"))
    said = command("rollback", "fraud").output
    assert greet() == [(1, "two")]
    for text in (said, warnings()[0], wait_until(lambda: [m for m in logged if "`data`" in m])[0]):
        assert "a rollback cannot take back" in text and "templates/a.html changed" in text


def test_a_stale_plugin_says_that_its_declared_files_have_moved_on(host):
    host.write("templates/a.html", "1")
    host.write("fraud.py", declaring("templates/*") + "int(TEXT)")
    host.write("templates/a.html", "one")
    assert "templates/a.html changed, and hotplug keeps no copy" in warnings()[0]


def test_history_shows_an_edit_and_a_rollback_goes_to_any(host, greet):
    host.write("fraud.py", configured())
    for amount in (1, 2, 3):
        host.write("fraud.toml", f"max_amount = {amount}\n")
    assert "-max_amount = 2\n+max_amount = 3" in command("history", "fraud", "--diff").stdout
    sources = json.loads(command("history", "fraud", "--json").stdout)["history"]
    assert command("rollback", "fraud", "--to", sources[2]["sha256"]).exit_code == 0
    assert (greet(), plugin(host, "fraud").config) == ([1], {"max_amount": 1})
