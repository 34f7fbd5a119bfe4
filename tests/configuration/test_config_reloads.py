"""Configuration is part of a generation: it commits, fails and rolls back with the code."""

import hashlib
import os

import pytest

import hotplug

from support.common import answering, declare_greet, hammering, plugin, stays, wait_until, write
from support.configuration import IMPORTS, LIMITS, configured, problem, update_volume

IN_A_FUNCTION = answering("hotplug.config(Limits).max_amount", IMPORTS + LIMITS)


def test_the_file_arrives_changes_and_goes(watching):
    host, greet = watching
    write(host.folder / "fraud.py", configured())
    wait_until(lambda: greet() == [500])
    for amount in (900, 901):
        write(host.folder / "fraud.toml", f"max_amount = {amount}")
        wait_until(lambda: greet() == [amount])  # noqa: B023
    (host.folder / "fraud.toml").unlink()
    wait_until(lambda: greet() == [500])
    assert plugin(host, "fraud").generation == 4


def test_without_a_class_it_is_the_table_as_it_is_written(host, greet):
    host.write("fraud.toml", "max-amount = 1\n[rules]\nnames = ['a']")
    host.write("fraud.py", answering("TABLE", "import hotplug\nTABLE = hotplug.config()"))
    assert greet() == [{"max-amount": 1, "rules": {"names": ["a"]}}]
    host.remove("fraud.toml")
    assert greet() == [{}]


def test_a_bad_edit_is_a_bad_save(host, greet, logged):
    host.write("fraud.toml", "max_amount = 900")
    host.write("fraud.py", configured())
    host.write("fraud.toml", "# limits\nmax_amount = 'many'")
    assert (greet(), plugin(host, "fraud").state) == ([900], "stale")
    found = problem(host)
    assert (found.reason, found.file, found.line) == ("config", f"{host.folder}/fraud.toml", 2)
    assert "fraud.toml:2: max_amount: expected a whole number, and found text" in found.message
    assert not host.reload()
    [report] = [message for message in logged if "reload failed" in message]
    assert report.count("fraud.toml") == 1
    host.write("fraud.toml", "max_amount = 900")
    assert (plugin(host, "fraud").state, plugin(host, "fraud").generation) == ("live", 1)


def test_a_plugin_that_lacks_a_value_is_retried_when_the_file_arrives(watching):
    host, greet = watching
    host.write("fraud.py", configured(classes=LIMITS.replace(" = 500", "")))
    assert plugin(host, "fraud").state == "failed"
    assert "fraud.toml: max_amount: it is missing" in problem(host).message
    write(host.folder / "fraud.toml", "max_amount = 7")
    wait_until(lambda: greet() == [7])


def test_code_and_configuration_that_need_each_other_go_live_together(host, greet):
    host.write("fraud.toml", "max_amount = 1")
    host.write("fraud.py", configured())
    host.write("fraud.toml", "ceiling = 2")
    assert greet() == [1]
    host.write("fraud.py", configured().replace("max_amount", "ceiling"))
    assert (greet(), plugin(host, "fraud").generation) == ([2], 2)


def test_the_digest_covers_the_file_only_while_there_is_one(host):
    own = hashlib.sha256(host.write("fraud.py", configured()).read_bytes()).hexdigest()
    digests = [plugin(host, "fraud").sha256]
    for amount in (1, 2, 1):
        host.write("fraud.toml", f"max_amount = {amount}")
        digests.append(plugin(host, "fraud").sha256)
    assert digests[0] == own
    assert digests[1] == digests[3]
    assert len(set(digests)) == 3


def test_a_file_that_no_plugin_asks_for_changes_nothing(host):
    before = host.write("fraud.py", answering("1")) and plugin(host, "fraud")
    host.write("fraud.toml", "not even TOML")
    assert plugin(host, "fraud") == before


@pytest.mark.parametrize("source", [configured(), IN_A_FUNCTION], ids=["top", "function"])
@pytest.mark.parametrize("first", [None, 900])
def test_a_rollback_takes_it_back_until_the_next_edit(host, greet, source, first):
    if first:
        host.write("fraud.toml", f"max_amount = {first}")
    host.write("fraud.py", source)
    assert greet() == [first or 500]
    host.write("fraud.toml", "max_amount = 1")
    assert greet() == [1]
    host.rollback("fraud")
    host.sync()
    assert greet() == [first or 500]
    host.write("fraud.toml", "max_amount = 2")
    assert (greet(), plugin(host, "fraud").rolled_back) == ([2], False)


def test_a_rollback_to_code_whose_file_is_no_longer_followed(host, greet):
    host.write("fraud.toml", "max_amount = 900")
    host.write("fraud.py", configured())
    host.write("fraud.py", answering("0"))
    host.write("fraud.toml", "max_amount = 1")
    host.rollback("fraud")
    host.write("other.py", "")
    host.write("other.py", "pass")
    assert greet() == [900]
    host.write("fraud.toml", "max_amount = 2")
    assert greet() == [0]


def test_a_bad_edit_is_a_bad_save_also_for_a_read_in_a_function(host, greet):
    host.write("fraud.toml", "max_amount = 900")
    host.write("fraud.py", IN_A_FUNCTION)
    before = plugin(host, "fraud").sha256
    assert greet() == [900]
    assert plugin(host, "fraud").sha256 == before  # Workers without a call yet still agree.
    host.write("fraud.toml", "max_amount = 901")
    host.write("fraud.toml", "max_amount = 'many'")
    assert (greet(), problem(host).reason) == ([901], "config")


def test_a_package_its_modules_and_a_helpers_function_use_the_plugins_file(host, greet):
    host.write("fraud.toml", "a = 1")
    host.write("_settings.toml", "a = 2")
    helper = "import hotplug\nOWN = hotplug.config()\ndef load(): return hotplug.config()"
    host.write("_settings.py", helper)
    host.write("fraud/inner.py", "import hotplug\nTABLE = hotplug.config()")
    above = "import _settings\nfrom . import inner\nLOADED = _settings.load()"
    host.write("fraud/__init__.py", answering("inner.TABLE, LOADED, _settings.OWN", above))
    assert greet() == [({"a": 1}, {"a": 1}, {"a": 2})]
    host.write("_settings.toml", "a = 3")
    assert greet()[0][2] == {"a": 3}


def test_the_file_may_be_in_another_of_the_hosts_folders_but_not_in_two(make_host, tmp_path):
    write(tmp_path / "settings/fraud.toml", "max_amount = 900")
    host = make_host(plugins=[tmp_path / "plugins", tmp_path / "settings"]).start()
    greet = declare_greet(host)
    host.write("fraud.py", configured())
    assert greet() == [900]
    host.write("fraud.toml", "max_amount = 1")
    assert greet() == [900]
    assert "remove all but one" in problem(host).message


def test_a_config_map_swaps_code_and_configuration_in_one_commit(watching):
    host, greet = watching

    def release(version, code):
        files = {"fraud.py": configured(f"{code}, limits.max_amount")}
        update_volume(host.folder, version, files | {"fraud.toml": f"max_amount = {version}"})
        wait_until(lambda: greet() == [(code, version)])

    release(1, 1)
    with hammering(greet) as seen:
        for version in (2, 3, 4):
            release(version, version)
        release(5, 4)
    assert seen <= {repr([pair]) for pair in [(1, 1), (2, 2), (3, 3), (4, 4), (4, 5)]}
    assert plugin(host, "fraud").generation == 5


def test_a_half_written_file_is_not_read(make_host):
    host = make_host(watch=True).start()
    greet = declare_greet(host)
    host.write("fraud.py", configured())
    with open(host.folder / "fraud.toml", "w") as file:
        file.write("max_amount = 9")
        file.flush()
        stays(lambda: greet() == [500])
        file.write("00")
    wait_until(lambda: greet() == [900])


def test_a_folder_that_vanishes_keeps_its_configuration(watching, tmp_path):
    host, greet = watching
    host.write("fraud.toml", "max_amount = 900")
    host.write("fraud.py", configured())
    os.rename(host.folder, tmp_path / "away")
    stays(lambda: greet() == [900], 0.8)
    write(tmp_path / "away/fraud.toml", "max_amount = 901")
    os.rename(tmp_path / "away", host.folder)
    wait_until(lambda: greet() == [901])


def test_a_folder_in_place_of_the_file_does_not_count_as_no_file(host, greet):
    (host.folder / "fraud.toml").mkdir()
    host.write("fraud.py", configured())
    assert "fraud.toml: this is a folder" in problem(host).message
    (host.folder / "fraud.toml").rmdir()
    host.sync()
    assert greet() == [500]


def test_a_swapped_release_changes_code_and_configuration_in_one_commit(make_host, tmp_path):
    def release(version):
        write(tmp_path / f"{version}/fraud.py", configured(f"{version}, limits.max_amount"))
        write(tmp_path / f"{version}/fraud.toml", f"max_amount = {version}")
        (tmp_path / "next").symlink_to(f"{version}")
        os.rename(tmp_path / "next", tmp_path / "plugins")

    release(1)
    greet = declare_greet(make_host(watch=True).start())
    with hammering(greet) as seen:
        for version in (2, 3, 4):
            release(version)
            wait_until(lambda: greet() == [(version, version)])  # noqa: B023
    assert seen <= {repr([(version, version)]) for version in (1, 2, 3, 4)}


def test_a_world_writable_file_is_refused(host, greet):
    host.write("fraud.py", configured())
    host.write("fraud.toml", "max_amount = 1", sync=False).chmod(0o666)
    host.sync()
    assert (greet(), problem(host).reason) == ([500], "untrusted")
    (host.folder / "fraud.toml").chmod(0o644)
    host.sync()
    assert greet() == [1]


@pytest.mark.parametrize("call", [hotplug.config, lambda: hotplug.read_text("a")])
def test_outside_a_plugin_the_error_says_so(call):
    with pytest.raises(hotplug.UsageError, match="works only in a plugin"):
        call()
