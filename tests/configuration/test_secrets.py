"""A secret is fetched through its reference, follows its file, and is in no output."""

import copy
import json
import pickle

import pytest

import hotplug

from support.common import needs, plugin, states, wait_until, write
from support.configuration import KEYED, configured, problem, update_volume
from support.operating import command

TEXT = "sk-3f9a1c7e"
REVEALING = configured("limits.api_key.reveal()", KEYED)
MODEL = """
import pydantic
class Limits(pydantic.BaseModel):
    api_key: hotplug.Secret
    max_amount: int = 500
"""


@pytest.fixture(params=["dataclass", "pydantic"])
def keyed(request):
    if request.param == "dataclass":
        return KEYED
    needs("pydantic")
    return MODEL


@pytest.fixture
def key_file(host, tmp_path):
    host.write("fraud.toml", "api_key = { file = '../secrets/key' }")
    return write(tmp_path / "secrets/key", f"{TEXT}\n")


def all_output(host, logged):
    """Return all that the log, the host and the commands say about the plugin."""
    commands = ["status", "status fraud", "events", "history fraud --diff", "reload"]
    results = [command(*each.split(), *more) for each in commands for more in ([], ["--json"])]
    assert "fraud" in results[0].output
    parts = [repr(host.status()), json.dumps(host.status().as_json())]
    return "\n".join([*parts, *(result.output for result in results), *logged])


def test_a_secret_from_the_environment(host, greet, keyed, monkeypatch, logged):
    monkeypatch.setenv("FRAUD_KEY", TEXT)
    host.write("fraud.toml", "api-key = { env = 'FRAUD_KEY' }")
    host.write("fraud.py", configured("limits", keyed))
    [limits] = greet()
    assert limits.api_key.reveal() == TEXT
    assert f"{limits.api_key}" == repr(limits.api_key) == "Secret(env='FRAUD_KEY')"
    assert plugin(host, "fraud").config == {"api_key": {"env": "FRAUD_KEY"}, "max_amount": 500}
    assert TEXT not in repr(limits) + all_output(host, logged)


def test_a_secret_can_be_compared_and_copied_but_not_pickled():
    secret = hotplug.Secret(TEXT)
    assert copy.deepcopy(secret) == hotplug.Secret(TEXT) != hotplug.Secret("another text")
    assert secret != TEXT and repr(secret) == "Secret(...)"
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(secret)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"k-1-k", "k-1-k"),
        (b"\xef\xbb\xbfk-2-k\r\n", "k-2-k"),
        (b" k-3-k\nk-4-k\n\n", " k-3-k\nk-4-k\n"),
    ],
)
def test_only_a_files_final_newline_is_dropped(host, greet, key_file, data, text):
    key_file.write_bytes(data)
    host.write("fraud.py", REVEALING)
    assert greet() == [text]


@pytest.mark.long
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("api_key = '{}'", "a secret is never written in this file"),
        ("api_key = {}", "this is not valid TOML"),
        ("api_key = '{}", "this is not valid TOML"),
        ("api_key = ['{}']", "expected a reference"),
        ("api_key = {{ value = '{}' }}", "expected a reference"),
        ("api_key = {{ env = 'FRAUD_KEY', default = '{}' }}", "expected a reference"),
        ("api_key = {{ env = '{}' }}", "the environment variable that `env` names is not set"),
        ("api_kye = '{}'", "did you mean 'api_key'?"),
        ("api_key = {{ env = 'FRAUD_KEY' }}\nmax_amount = '{}'", "max_amount: expected a"),
    ],
)
def test_a_secret_that_is_pasted_into_the_file_is_not_repeated(
    host, keyed, monkeypatch, logged, line, message
):
    pasted = "pasted-by-mistake"
    monkeypatch.setenv("FRAUD_KEY", TEXT)
    host.write("fraud.toml", "api_key = { env = 'FRAUD_KEY' }", sync=False)
    host.write("fraud.py", configured(classes=keyed))
    host.write("fraud.toml", line.format(pasted))
    assert (problem(host).reason, message in problem(host).message) == ("config", True)
    output = all_output(host, logged)
    assert pasted not in output and TEXT not in output


def test_only_a_secret_field_takes_a_reference(host, keyed):
    host.write("fraud.toml", "api_key = { env = 'HOME' }")
    host.write("fraud.py", configured(classes=keyed.replace("hotplug.Secret", "str")))
    assert "only a hotplug.Secret field takes a reference" in problem(host).message


def test_pydantics_own_secret_type_is_refused(host):
    needs("pydantic")
    host.write("fraud.toml", "api_key = 'text'")
    host.write(
        "fraud.py", configured(classes=MODEL.replace("hotplug.Secret", "pydantic.SecretStr"))
    )
    assert "make it a hotplug.Secret" in problem(host).message


def test_secrets_in_nested_and_optional_fields(host, greet, key_file):
    classes = KEYED.replace("Limits", "Bank") + "@dataclass\nclass Limits:\n"
    classes += "    banks: dict[str, Bank]\n    spare: hotplug.Secret | None = None\n"
    host.write("fraud.toml", f"[banks.first]\napi_key.file = '{key_file}'")
    host.write("fraud.py", configured("limits.banks['first'].api_key, limits.spare", classes))
    assert greet() == [(hotplug.Secret(TEXT), None)]


@pytest.mark.parametrize(
    "statement",
    [
        "int(limits.api_key.reveal())",
        "{}[limits.api_key.reveal().encode()]",
        "raise OSError from ValueError(f'https://user:{limits.api_key.reveal()}@bank')",
        "raise ExceptionGroup('both', [KeyError(limits.api_key.reveal())])",
    ],
)
@pytest.mark.parametrize("place", ["load", "call", "clean-up"])
def test_a_secret_in_a_plugins_exception_is_masked(host, greet, key_file, logged, statement, place):
    uses = {"load": "fail()", "call": "", "clean-up": "hotplug.on_unload(fail)"}
    result = "fail()" if place == "call" else "1"
    host.write("fraud.py", f"{configured(result, KEYED)}def fail(): {statement}\n{uses[place]}")
    greet()
    host.reload("fraud")
    wait_until(lambda: "<secret>" in "".join(logged))
    assert TEXT not in all_output(host, logged)


def test_a_secret_is_masked_however_repr_spells_its_quotes(host, key_file):
    write(key_file, "it's-a\\key")
    host.write("fraud.py", configured(classes=KEYED) + """{}['"' + limits.api_key.reveal()]""")
    assert problem(host).message == """KeyError: '"<secret>'"""


def test_a_validator_that_quotes_a_secret_is_masked(host, key_file, logged):
    needs("pydantic")
    validator = """
    @pydantic.model_validator(mode="after")
    def check(self): raise ValueError(f"{self.api_key.reveal()} has expired")\n"""
    host.write("fraud.py", configured(classes=MODEL + validator))
    assert "<secret> has expired" in problem(host).message
    assert TEXT not in all_output(host, logged)


@pytest.mark.parametrize("result", ["'x' * 190 + KEY", "KEY * 40", "[KEY.encode() * 40]"])
def test_a_trace_shows_no_part_of_a_secret(host, greet, key_file, result):
    host.write("fraud.py", configured(result, KEYED) + "KEY = limits.api_key.reveal()")
    with host.attach("trace", target="greet", args=True, count=1) as attachment:
        greet()
        shown = str(list(attachment))
    assert "<sec" in shown and "..." in shown and TEXT[:3] not in shown


def test_a_changed_file_reloads_the_plugin_and_counts_in_no_digest(watching, tmp_path):
    host, greet = watching
    key = write(tmp_path / "secrets/key", "first-key")
    host.write("fraud.toml", f"api_key = {{ file = '{key}' }}")
    host.write("fraud.py", REVEALING)
    before = plugin(host, "fraud").sha256
    write(key, "second-key")
    wait_until(lambda: greet() == ["second-key"])
    assert (plugin(host, "fraud").generation, plugin(host, "fraud").sha256) == (2, before)


def test_a_secret_volume_that_is_mounted_late_and_then_updated(watching, tmp_path):
    host, greet = watching
    host.write("fraud.toml", "api_key = { file = '../volume/key' }")
    host.write("fraud.py", REVEALING)
    assert "volume/key does not exist; create or mount it" in problem(host).message
    for version in (1, 2, 3):
        update_volume(tmp_path / "volume", version, {"key": f"key-{version}", "other": "a"})
        wait_until(lambda: greet() == [f"key-{version}"])  # noqa: B023
    update_volume(tmp_path / "volume", 4, {"key": "key-3", "other": "b"})
    host.sync()
    assert plugin(host, "fraud").generation == 3


def test_a_variable_that_is_set_late(host, greet, monkeypatch):
    monkeypatch.delenv("FRAUD_KEY", raising=False)
    host.write("fraud.toml", "api_key = { env = 'FRAUD_KEY' }")
    host.write("fraud.py", REVEALING)
    assert "api_key: the environment variable FRAUD_KEY is not set" in problem(host).message
    monkeypatch.setenv("FRAUD_KEY", TEXT)
    host.sync()
    assert greet() == [TEXT]


@pytest.mark.parametrize(
    ("data", "why"), [(None, "does not exist"), (b"\n", "is empty"), (b"\xff", "is not UTF-8")]
)
def test_a_file_that_goes_bad_is_a_bad_save(host, greet, key_file, data, why):
    host.write("fraud.py", REVEALING)
    key_file.write_bytes(data) if data else key_file.unlink()
    host.sync()
    assert (greet(), states(host), why in problem(host).message) == ([TEXT], {"fraud": "stale"}, 1)
    write(key_file, "second-key")
    host.sync()
    assert greet() == ["second-key"]


def test_a_rollback_keeps_the_newest_secret_and_outlasts_the_next(host, greet, key_file):
    host.write("fraud.py", REVEALING)
    host.write("fraud.py", configured("'newer code'", KEYED))
    write(key_file, "second-key")
    host.sync()
    host.rollback("fraud")
    assert greet() == ["second-key"]
    write(key_file, "third-key")
    host.sync()
    assert (greet(), plugin(host, "fraud").rolled_back) == (["third-key"], True)


def test_a_stale_plugin_says_that_it_has_the_old_secret(host, greet, key_file):
    host.write("fraud.py", REVEALING)
    host.write("fraud.py", "x = (")
    write(key_file, "second-key")
    host.sync()
    assert greet() == [TEXT]
    [warning] = plugin(host, "fraud").warnings
    assert "has the old secret" in warning
    assert command(*warning.split("`")[1].split()[1:]).exit_code == 0
    assert (greet(), plugin(host, "fraud").warnings) == (["second-key"], [])
