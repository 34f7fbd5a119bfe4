"""`reload --batch`."""

import signal

import pytest

from support.common import answering, saying, stays, wait_until
from support.fleet import as_json
from support.operating import command

TRIALS = ("--no-watch", "--canary", "50%", "--trial-calls", "10")
BY_HAND = ("--no-watch", "--canary", "50%", "--no-auto-promote")


def on_trial(fleet):
    hosts = as_json("status", fleet.on)["hosts"]
    return [host["machine"] for host in hosts if host["plugins"][0]["trial"]]


@pytest.mark.slow
def test_a_batch_waits_for_the_one_before_and_a_second_run_finishes_the_job(fleet, launch):
    _web1, _, web3 = fleet.serving(3, *BY_HAND)
    fleet.save(saying("two"))
    release = launch("reload", "--batch", "2", fleet.on)
    wait_until(lambda: on_trial(fleet) == ["web1", "web2"], explain=release.explain)
    assert command("promote", "hello", "--on=ssh:web1").exit_code == 0
    stays(lambda: not web3.has_said("two"))
    release.end(signal.SIGKILL)
    release = launch("reload", "--batch", "2", fleet.on)
    assert command("promote", "hello", "--on=ssh:web2").exit_code == 0
    wait_until(lambda: on_trial(fleet) == ["web3"], explain=release.explain)
    assert release.end(signal.SIGINT) == 1 and "with 2 machines released" in release.stderr
    assert command("promote", "hello", "--on=ssh:web3").exit_code == 0
    assert "released to 3 machines" in command("reload", "--batch", "2", fleet.on).stdout
    hosts = as_json("status", fleet.on)["hosts"]
    assert [host["plugins"][0]["generation"] for host in hosts] == [2, 2, 2]


@pytest.mark.long
def test_a_rejection_takes_back_the_machines_before_it(fleet):
    web1, _, web3 = fleet.serving(3, *TRIALS)
    fleet.save(answering("'two' if 'web2' not in __file__ else 1 / 0"))
    result = command("reload", "--batch", "1", fleet.on)
    assert result.exit_code == 1
    assert result.stderr.startswith("hotplug: the release failed on web2, and has stopped\n")
    assert "ZeroDivisionError" in result.stderr
    assert result.stdout == "back at their earlier source: web1, web2\nnot touched: web3\n"
    assert web1.has_said("two") and not web3.has_said("two")
    fleet.say("one")
    fleet.save(saying("three"))
    assert command("reload", "hello", "--batch", "3", fleet.on).exit_code == 0
    fleet.say("three")


@pytest.mark.slow
def test_plugins_and_their_helper_go_back_together_and_come_forward_again(fleet):
    for machine in (fleet.add("web1"), fleet.add("web2")):
        machine.save("OLD = 'one'", "_words")
        for name in ("hello", "other"):
            machine.save(answering("OLD", "from _words import OLD"), name)
        machine.serve("--no-watch", FORKS="1")
    web1, web2 = fleet.all
    fleet.say("one", "one")
    fleet.save("NEW = 'two'", "_words")
    for name in ("hello", "other"):
        fleet.save(answering("NEW", "from _words import NEW"), name)
    web1.save(saying("added"), "added")
    web2.save("def broken(:", "added")
    result = as_json("reload", "--batch", "1", fleet.on)
    assert result["taken_back"] == ["web1", "web2"] and result["failed"] == ["web2"]
    fleet.say("one", "one")
    assert not [line for line in web1.program.out if "one" in line and "two" in line]
    web2.save(saying("added"), "added")
    assert as_json("reload", "--batch", "1", fleet.on)["released"] == ["web1", "web2"]
    fleet.say("added", "two", "two")


@pytest.mark.slow
def test_a_failure_ends_the_trials_of_its_batch(fleet):
    web1, web2 = fleet.serving(2, *BY_HAND)
    web1.save(saying("two"))
    web2.save("import time\ntime.sleep(1)\nraise ValueError")
    result = as_json("reload", "--batch", "2", fleet.on)
    assert result["failed"] == ["web2"] and result["taken_back"] == ["web1", "web2"]
    assert on_trial(fleet) == []
    fleet.say("one")


@pytest.mark.slow
def test_a_failure_to_go_back_is_said_first(fleet, launch):
    web1, _ = fleet.serving(2, *BY_HAND)
    fleet.save(saying("two"))
    release = launch("reload", "--batch", "1", fleet.on)
    wait_until(lambda: on_trial(fleet) == ["web1"], explain=release.explain)
    assert command("promote", "hello", "--on=ssh:web1").exit_code == 0
    wait_until(lambda: on_trial(fleet) == ["web2"], explain=release.explain)
    (web1.folder / "sshd_config").unlink()
    assert command("rollback", "hello", "--on=ssh:web2").exit_code == 0
    assert release.wait() == 1
    assert release.err[0].startswith(
        "hotplug: NOT TAKEN BACK, so the release may be serving on web1"
    )
    assert release.out == ["back at their earlier source: web2"]


@pytest.mark.slow
def test_a_deleted_plugin_comes_back_until_the_next_release(fleet):
    web1, web2 = fleet.serving(2, "--no-watch", FORKS="1")
    for machine in fleet.all:
        (machine.folder / "plugins/hello.py").unlink()
    web1.save(saying("two"), "other")
    web2.save("def broken(:", "other")
    result = as_json("reload", "--batch", "1", fleet.on)
    assert result["taken_back"] == ["web1", "web2"] and web1.has_said("two")
    fleet.say("one")
    assert "hello: unloaded" in command("reload", "hello", "--on=ssh:web2").stdout
    web2.says()
    web2.save(saying("two"), "other")
    assert as_json("reload", "--batch", "1", fleet.on)["released"] == ["web1", "web2"]
    fleet.say("two")


@pytest.mark.slow
def test_it_does_not_begin_unless_every_machine_can_take_part(fleet):
    [web1] = fleet.serving(1, "--no-watch")
    fleet.serving(1)
    fleet.add("idle")
    web1.save(saying("two"))
    result = command("reload", "--batch", "1", fleet.on)
    assert result.exit_code == 1 and "no machine has changed" in result.stderr
    assert "web2: it loads each save at once" in result.stderr and "idle: no prog" in result.stderr
    assert as_json("status", "--on=ssh:web1")["hosts"][0]["plugins"][0]["generation"] == 1


@pytest.mark.slow
def test_a_machine_without_the_new_files_and_an_operators_rollback_are_reported(fleet):
    web1, _ = fleet.serving(2, "--no-watch")
    web1.save(saying("two"))
    result = command("reload", "--batch", "1", fleet.on)
    assert result.exit_code == 1 and "serve different sources of hello" in result.stderr
    assert command("rollback", "hello", "--on=ssh:web1").exit_code == 0
    result = command("reload", "--batch", "1", fleet.on)
    assert result.exit_code == 0 and "hello stays rolled back" in result.stderr
    fleet.say("one")
