"""`--using torch`, with the real torch, in processes of their own."""

import json
import shutil
import sys

import pytest

from support.common import ROOT, run, write

pytestmark = pytest.mark.slow
STARTING = 120


@pytest.fixture
def training(tmp_path):
    shutil.copytree(ROOT / "examples/training", tmp_path, dirs_exist_ok=True)
    return tmp_path


def line_of(path, text):
    lines = path.read_text().splitlines()
    return f"{path.name}:{next(n for n, line in enumerate(lines, 1) if text in line)})"


def stacks_with(folder, name):
    return [s for s in (folder / "profile.collapsed").read_text().splitlines() if name in s]


def test_the_example_takes_a_new_learning_rate_and_shows_operators_by_line(training, launch):
    process = launch("serve", "train.py")
    process.prints("learning rate 0.001", STARTING)
    command = launch("profile", "--using", "torch", "-d", "2", "-f", "collapsed")
    command.logs("profiling", STARTING)
    plugin = training / "plugins/learning_rate.py"
    plugin.write_text(plugin.read_text().replace("return 0.001", "return 0.5"))
    process.prints("learning rate 0.5")
    command.has_printed("wrote", STARTING)
    script = training / "train.py"
    for operator, text, span in [
        ("aten::ne ", "tokens != PADDING", "forward"),
        ("aten::embedding ", "model(tokens)", "forward"),
        (";AddmmBackward0", "loss.backward()", "backward"),
    ]:
        stacks = stacks_with(training, operator)
        assert stacks and all(f"{line_of(script, text)};{span} (" in stack for stack in stacks)
    assert not stacks_with(training, "hotplug line")


def test_record_covers_a_whole_run_and_merges_with_a_trace_of_torchs(training):
    done = run("record", "--using", "torch", "-f", "chrome", "train.py", "--", "5", cwd=training)
    assert done.returncode == 0, done.stderr
    script = """
        import torch
        with torch.profiler.profile() as profiler:
            torch.ones(3).cos()
        profiler.export_chrome_trace("own.json")
    """
    run(write(training / "own.py", script), command=[sys.executable], cwd=training, check=True)
    run("merge", "profile.trace.json", "own.json", "-o", "all.json", cwd=training, check=True)
    events = json.loads((training / "all.json").read_text())["traceEvents"]
    ours, theirs = ([e["ts"] for e in events if e["name"] == n] for n in ("aten::ne", "aten::cos"))
    assert len(ours) == 5 and max(ours) < theirs[0] < max(ours) + 200e6


def test_threads_that_already_run_are_seen_in_cycle_after_cycle(tmp_path):
    script = """
        import gc, sys, threading, time, torch, hotplug
        torch.set_num_threads(1)
        a, done = torch.ones(8), False

        def compare():
            while not done:
                a != a
                a + a

        def state():
            return sys.getswitchinterval(), threading.gettrace(), gc.isenabled()

        threads = [threading.Thread(target=compare) for _ in range(2)]
        for thread in threads:
            thread.start()
        with hotplug.Host() as host:
            before, seen = state(), set()
            for _ in range(25):
                with host.attach("torch") as attachment:
                    time.sleep(0.02)
                    try:
                        host.attach("torch")
                    except hotplug.HotplugError as error:
                        refusal = error
                profile = attachment.result
                for _, frames, _ in profile.stacks():
                    if frames[-1].function in ("aten::ne", "aten::add"):
                        seen.add(f"{frames[-1].function} at {profile.text(frames[-2])}")
        done = True
        print(sorted(seen), state() == before, refusal, sep="\\n")
    """
    done = run(write(tmp_path / "job.py", script), command=[sys.executable], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    seen, is_restored, refusal = done.stdout.splitlines()
    assert (seen, is_restored) == ("['aten::add at a + a', 'aten::ne at a != a']", "True")
    assert "torch has one profiler" in refusal


def test_a_data_loaders_forked_workers_carry_on_under_record(tmp_path):
    script = """
        import torch
        loader = torch.utils.data.DataLoader(
            torch.arange(40), batch_size=4, num_workers=1, multiprocessing_context="fork"
        )
        print(sum(int(batch.sum()) for batch in loader))
    """
    write(tmp_path / "job.py", script)
    done = run("record", "--using", "torch", "-f", "collapsed", "job.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "780\n"), done.stderr
    assert stacks_with(tmp_path, "job.py:5);aten::sum")


def test_the_programs_own_profiler_ends_this_one_and_both_keep_their_results(tmp_path):
    script = """
        import torch, hotplug
        from hotplug.instruments.profile import summary
        a = torch.ones(8)
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
        with hotplug.Host() as host:
            attachment = host.attach("torch", duration=600)
            a.sin()
            with torch.profiler.profile(schedule=schedule) as own:
                attachment.wait()
                try:
                    host.attach("torch")
                except hotplug.HotplugError as error:
                    print(error)
                own.step()
                a.cos()
            print(list(summary.by_name(attachment.result, "operator")), attachment.result.notes)
            print([event.name for event in own.events() if "aten" in event.name])
    """
    done = run(write(tmp_path / "job.py", script), command=[sys.executable], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    refusal, ours, theirs = done.stdout.splitlines()
    assert "torch's profiler is in use" in refusal
    assert ours.startswith("['aten::sin'] [\"stopped early: the program started")
    assert theirs == "['aten::cos']"
