"""Every command that takes `--on`, through a real ssh and sshd."""

import json
import os
import re
import signal
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.common import answering, run, saying, wait_until
from support.fleet import as_json
from support.operating import command


@pytest.mark.long
def test_status_groups_the_machines_that_agree(fleet, monkeypatch):
    _web1, _, web3 = fleet.serving(3, "--no-watch")
    monkeypatch.setenv("HOTPLUG_ON", "ssh:web1,web2 ssh:web3,web1")
    hosts = as_json("status")["hosts"]
    assert [(h["machine"], h["pid"]) for h in hosts] == [(m.name, m.program.pid) for m in fleet.all]
    web3.save(saying("two"))
    assert command("reload", "--on", "ssh:web3").exit_code == 0
    shown = command("status").stdout
    assert "3 machines: web1, web2, web3" in shown and "hello: the machines disagree" in shown
    rows = [line.split("greet")[1].strip() for line in shown.splitlines() if "greet" in line]
    assert rows == ["web1, web2", "web3"]
    unwell = command("health")
    assert unwell.exit_code == 1 and "on web1, web2; live" in unwell.stdout
    assert [each["machine"] for each in as_json("ps")["programs"]] == ["web1", "web2", "web3"]


@pytest.mark.slow
def test_changes_reach_every_process_of_every_machine(fleet):
    fleet.serving(2, "--no-watch", FORKS="1")
    fleet.save(saying("two"))
    assert command("reload", fleet.on).stdout == "plugins in 4 processes on 2 machines: 1 live\n"
    fleet.say("two")
    history = as_json("history", "hello", "--diff", fleet.on)["history"]
    assert "+    return 'two'" in history[0]["diff"]
    hosts = as_json("rollback", "hello", fleet.on)["hosts"]
    assert [host["machine"] for host in hosts] == ["web1", "web1", "web2", "web2"]
    fleet.say("one")
    assert command("rollback", "hello", "--to", history[0]["sha256"][:8], fleet.on).exit_code == 0
    fleet.say("two")
    assert command("disable", "hello", fleet.on).exit_code == 0
    fleet.say()
    assert command("enable", "hello", fleet.on).exit_code == 0
    fleet.say("two")
    assert {each["machine"] for each in as_json("events", fleet.on)["events"]} == {"web1", "web2"}


@pytest.mark.slow
def test_a_failed_load_names_its_machine(fleet):
    _, web2 = fleet.serving(2, "--no-watch", "--metrics")
    web2.save("def broken(:")
    result = command("reload", fleet.on)
    assert result.exit_code == 1 and "keeps serving on web2 (syntax)" in result.stderr
    problems = as_json("health", fleet.on)["problems"]
    assert ("stale", "web2") in [(each["kind"], each.get("machine")) for each in problems]
    assert command("health", "--ready", fleet.on).exit_code == 0
    families = text_string_to_metric_families(command("metrics", fleet.on).stdout)
    values = {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}
    assert values["hotplug_loads_total", "hello", "live"] == 2
    assert values["hotplug_loads_total", "failed", "hello"] == 1
    assert values["hotplug_plugin_state", "hello", "stale"] == 1


@pytest.mark.slow
def test_served_metrics_keep_the_machines_apart(fleet, launch):
    _, web2 = fleet.serving(2)
    exporter = launch("metrics", "--listen", "127.0.0.1:0", fleet.on)
    exporter.logs("serving http")
    url = re.search(r"http://\S+/metrics", exporter.stderr)[0]

    def found():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            families = text_string_to_metric_families(page.read().decode())
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    loads = {("hotplug_loads_total", name, "hello", "live"): 1 for name in ("web1", "web2")}
    assert loads.items() <= found().items()
    (web2.folder / "sshd_config").unlink()
    now = found()
    assert [now.get(key) for key in loads] == [1, None]
    assert now["hotplug_problems", "unanswered", "web2", ""] == 1
    assert exporter.end(signal.SIGTERM) == 0


@pytest.mark.slow
def test_promote_passes_over_a_machine_that_has_promoted_already(fleet):
    fleet.serving(2, "--no-watch", "--canary", "10%", "--no-auto-promote")
    fleet.save(saying("two"))
    assert "1 on trial" in command("reload", fleet.on).stdout
    assert command("promote", "hello", "--on", "ssh:web1").exit_code == 0
    assert "generation 2 is live in 2 processes" in command("promote", "hello", fleet.on).stdout
    again = command("promote", "hello", fleet.on)
    assert again.exit_code == 1 and "is not on trial" in again.stderr


@pytest.mark.slow
def test_two_names_for_one_machine_do_not_undo_a_rollback(fleet):
    [web1] = fleet.serving(1)
    (fleet.folder / "alias").symlink_to("web1")
    web1.save(saying("two"))
    web1.says("two")
    result = command("rollback", "hello", "--on", "ssh:web1,alias")
    assert result.exit_code == 0 and "it is the same machine as" in result.stderr
    assert as_json("status", fleet.on)["hosts"][0]["plugins"][0]["generation"] == 3


@pytest.mark.slow
def test_instruments_are_merged(fleet, tmp_path):
    fleet.serving(2)
    options = ("-d", "0.5", "--set", "idle=true", "-f", "chrome", "-o", tmp_path)
    facts = as_json("profile", *options, fleet.on)
    assert facts["machines"] == ["web1", "web2"] and facts["processes"] == 2
    events = json.loads((tmp_path / "profile.trace.json").read_text())["traceEvents"]
    names = {each["args"]["name"] for each in events if each["name"] == "process_name"}
    assert names == {f"pid {each.program.pid} on {each.name}" for each in fleet.all}
    assert {each["machine"] for each in as_json("stacks", fleet.on)["hosts"]} == {"web1", "web2"}
    assert "app:main on web2 (pid" in command("memory", "--trim", fleet.on).stdout
    calls = command("trace", "greet", "-d", "0.3", "--json", fleet.on).stdout.splitlines()
    assert {json.loads(line)["machine"] for line in calls} == {"web1", "web2"}
    lines = command("top", "-d", "1", "--every", "0.3", "--json", fleet.on).stdout.splitlines()
    processes = [each for line in lines for each in json.loads(line)["processes"]]
    assert {each["machine"] for each in processes} == {"web1", "web2"}


@pytest.mark.slow
def test_ctrl_c_keeps_the_results_and_a_kill_detaches(fleet, launch, tmp_path):
    fleet.serving(2)

    def attached():
        return [host["instruments"] for host in as_json("status", fleet.on)["hosts"]]

    for number in (signal.SIGINT, signal.SIGKILL):
        profiling = launch("profile", "-d", "300", fleet.on)
        wait_until(lambda: attached() == [["profile"]] * 2, explain=profiling.explain)
        os.killpg(profiling.pid, number)  # A terminal signals the whole group.
        if profiling.wait() == 0:
            assert "2 processes, 2 machines" in profiling.stdout
        wait_until(lambda: attached() == [[]] * 2)
    assert (tmp_path / "profile.html").exists()


@pytest.mark.slow
def test_events_are_followed_on_every_machine(fleet, launch):
    fleet.serving(2)
    following = launch("events", "-f", fleet.on)
    fleet.save(answering("'two'"))
    for each in fleet.all:
        following.has_printed(f"{each.name} (pid {each.program.pid})  hello: reloaded")
    assert following.end(signal.SIGINT) == 0


@pytest.mark.parametrize(
    "name", ["-oProxyCommand=touch x", "a;touch x", "$(touch x)", "a@-b", "a b", "a,,b", "a\nb"]
)
def test_a_name_cannot_be_an_option_or_a_command(name):
    result = command("status", f"--on=ssh:{name}")
    assert result.exit_code == 2 and "is not a machine's name" in result.stderr


def test_the_remote_command_and_the_arguments_stay_text(fleet):
    [web1] = fleet.serving(1)
    mark = web1.folder / "mark"
    odd = web1.folder / "it's a=b; $(c)"
    (web1.folder / "bin/hotplug").rename(odd)
    assert command("status", fleet.on, "--remote-command", odd).exit_code == 0
    result = command("status", fleet.on, "--remote-command", f"true; touch {mark}")
    assert result.exit_code == 1 and "cannot run true; touch" in result.stderr
    result = command("disable", f"$(touch {mark})", fleet.on, "--remote-command", odd)
    assert "web1: there is no plugin named '$(touch" in result.stderr and result.exit_code == 2
    assert command("status", fleet.on, "--remote-command=-x").exit_code == 2
    assert not mark.exists()


@pytest.mark.parametrize(
    "words",
    ["install hello", "attach 999999999", "detach", "tune greet", "new x --hook a", "cache"],
)
def test_commands_for_this_machine_refuse_other_machines(words, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    result = command(*words.split(), "--on", "ssh:web1")
    assert result.exit_code == 2 and "does not take --on" in result.stderr
    monkeypatch.setenv("HOTPLUG_ON", "ssh:web1")
    result = command(*words.split(), *["list"] * (words == "cache"))
    assert result.exit_code == 2 and "HOTPLUG_ON is set" in result.stderr


@pytest.mark.process
def test_a_stray_variable_does_not_keep_a_program_from_starting(tmp_path):
    (tmp_path / "app.py").write_text("print('running')")
    done = run("serve", "app.py", cwd=tmp_path, env={"HOTPLUG_ON": "ssh:web1"})
    assert done.stdout == "running\n" and "HOTPLUG_ON is ignored" in done.stderr
    assert run("serve", "app.py", "--on", "ssh:web1", cwd=tmp_path).returncode == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("status --on web1", "take ssh:HOST,HOST or"),
        ("status --on k8s:", "take ssh:HOST,HOST or"),
        ("status --namespace shop", "--namespace needs --on"),
        ("status --on ssh:web1 --container app", "go with --on k8s:"),
        ("reload --batch 2", "--batch needs --on"),
        (f"events -f --on ssh:{','.join(f'web{n}' for n in range(257))}", "at most 256, not 257"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_usage(words, message):
    result = command(*words.split())
    assert result.exit_code == 2 and message in result.stderr
