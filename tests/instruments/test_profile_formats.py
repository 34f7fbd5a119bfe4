"""Each format in a reader that is not hotplug's, and `merge`."""

import gzip
import json
import os
import pstats
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotplug import HotplugError
from hotplug.instruments.builtin.torch.timelines import TimelineBuilder, TorchEvent
from hotplug.instruments.profile import formats
from hotplug.instruments.profile.formats import chrome
from hotplug.instruments.profile.model import ROOT, Frame, Profile, merged
from hotplug.instruments.wire import from_wire

from support.common import run
from support.profiles import known_profile


def written(folder, name, profile=None):
    return (profile or known_profile()).write(folder, [name])[0]


def bars(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_pstats_has_own_and_total_times_and_callers(tmp_path):
    stats = pstats.Stats(str(written(tmp_path, "pstats")))
    table = {key[2]: row for key, row in stats.stats.items()}
    assert stats.total_tt == pytest.approx(10)
    assert table["main"][2:4] == (1, 8)
    assert table["price [tax generation 2]"][2:4] == (5, 5)
    assert [key[2] for key in table["price [tax generation 1]"][4]] == ["checkout"]
    stats.sort_stats("cumulative").print_callers()


def test_collapsed_has_one_line_a_stack(tmp_path):
    lines = written(tmp_path, "collapsed").read_text().splitlines()
    stack = "main (/srv/app.py:3);checkout (<span>:0);price [tax generation 2]"
    assert f"{stack} (/srv/plugins/tax.py:2) 5000000" in lines
    assert sorted(line.count(";") for line in lines) == [0, 0, 2, 2]
    assert all(line.isprintable() for line in lines)


@pytest.mark.slow
def test_flamegraph_pl_reads_collapsed(tmp_path):
    script = shutil.which("flamegraph.pl") or "/usr/share/perl5/Devel/NYTProf/flamegraph.pl"
    if not os.path.exists(script):
        pytest.skip("needs flamegraph.pl, which is in Debian's libdevel-nytprof-perl")
    command = ["perl", script, written(tmp_path, "collapsed")]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "(/srv/plugins/tax.py:2) (5,000,000 samples, 50.00%)" in done.stdout
    assert not done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("go"), reason="needs `go tool pprof`, from Debian's golang-go")
def test_pprof_reads_the_times_lines_and_labels(tmp_path):
    def pprof(*flags, profile=None):
        command = ["go", "tool", "pprof", *flags, written(tmp_path, "pprof", profile)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return " ".join(done.stdout.split())

    top = pprof("-top", "-lines")
    assert "Type: wall" in top
    assert "Duration: 8s, Total samples = 10s" in top
    assert "5s 50.00% price [tax generation 2] /srv/plugins/tax.py:2" in top
    assert "7s 70.00% main /srv/app.py:3" in top
    assert "accounting for 7s" in pprof("-top", "-tagfocus", "plugin=^tax$")
    assert "accounting for 5s" in pprof("-top", "-tagfocus", "generation=^2$")
    assert "accounting for 8s" in pprof("-top", "-tagfocus", "thread=MainThread")
    assert "wall/nanoseconds" in pprof("-raw", profile=Profile())


@given(st.lists(st.tuples(st.text("abc", min_size=1, max_size=4), st.floats(1e-7, 1e-2))))
def test_chrome_bars_nest_and_add_up(samples):
    profile = Profile()
    for names, seconds in samples:
        profile.add([Frame(name, "f.py", 1, depth) for depth, name in enumerate(names)], seconds)
    events = [e for e in json.loads(chrome.render(profile))["traceEvents"] if e["ph"] == "X"]
    spans = [(event["ts"], event["ts"] + event["dur"]) for event in events]
    assert not [1 for a, b in spans for c, d in spans if a < c < b < d]
    total = sum(len(names) * seconds for names, seconds in samples) * 1e6
    assert sum(event["dur"] for event in events) == pytest.approx(total, abs=4 * len(samples))


def test_a_profile_survives_the_socket_and_merges_by_the_clock():
    first = known_profile()
    second = from_wire(json.loads(json.dumps(first.to_json())))
    assert list(second.stacks()) == list(first.stacks()) and second.sources == first.sources
    second.started += 3
    both = merged([second, first])
    assert (both.seconds, both.duration) == (20, pytest.approx(11))
    assert sorted(track.slices[0][0] for track in both.tracks) == pytest.approx([0, 0, 3, 3])


def test_an_empty_profile_is_written_in_every_format(tmp_path):
    files = Profile().write(tmp_path / "new/folder", formats.FILES)
    assert [file.name for file in files] == list(formats.FILES.values())
    assert pstats.Stats(str(files[-1])).total_tt == 0
    with pytest.raises(HotplugError, match="did you mean 'html'"):
        Profile().write(tmp_path, ["htm"])


def test_cleaning_removes_only_what_hotplug_wrote(tmp_path):
    known_profile().write(tmp_path, ["html", "chrome", "pstats"])
    for name in ("notes.txt", "profile.collapsed", "profile.pstats"):
        (tmp_path / name).write_text("the user's")
    formats.clean(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["notes.txt", "profile.collapsed", "profile.pstats"]


@pytest.mark.process
def test_merge_puts_traces_on_one_clock_and_keeps_their_processes_apart(tmp_path):
    early, late = known_profile(), known_profile()
    late.started = early.started + 20
    early.write(tmp_path / "runs/a", formats.FILES)
    late.write(tmp_path / "runs/b", ["chrome"])
    foreign = '[{"ph": "X", "name": "other", "pid": "GPU", "tid": 1, "ts": 500, "dur": 1},'
    (tmp_path / "other.json.gz").write_bytes(gzip.compress(foreign.encode()))
    for _ in range(2):  # the second time, its own output is in the folder
        done = run("merge", "runs", "other.json.gz", "-o", "runs/all.json", cwd=tmp_path)
        assert "from 3 traces" in done.stdout, done.stderr
    events = bars(tmp_path / "runs/all.json")
    starts = {event["pid"]: event["ts"] for event in events if event["name"] in ("main", "other")}
    assert sorted(starts.values()) == pytest.approx([0, 0, 20e6], abs=2)


@pytest.mark.process
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ('{"traceEvents": [{"ph"', "is not whole JSON"),
        ('{"profiles": []}', "is not a Chrome trace"),
        ('[{"ph": "X", "ts": "soon"}]', "not a number"),
    ],
)
def test_merge_names_a_bad_file_and_leaves_the_output_alone(tmp_path, content, message):
    if content:
        (tmp_path / "bad.json").write_text(content)
    (tmp_path / "all.json").write_text("earlier")
    done = run("merge", "bad.json", "-o", "all.json", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "all.json").read_text()) == (1, "earlier")
    assert "bad.json" in done.stderr and message in done.stderr


def test_operators_get_their_own_time_and_kernels_go_under_their_launchers():
    profile = Profile("operator")
    line = profile.push(ROOT, Frame("step", "train.py", 7))
    layout = TimelineBuilder(profile, lambda event: line)
    on_cpu = [
        TorchEvent(1, 5, "linear", 1, id=1),
        TorchEvent(2, 3, "mm", 1, id=2),
        TorchEvent(6, 8, "ne", 1),
    ]
    layout.add(profile.track(1, "cpu"), on_cpu)
    layout.add(profile.track(2, "gpu"), [TorchEvent(4, 14, "kernel", 7, "GPU 0", id=2)])
    found = {"/".join(f.function for f in frames): s for _, frames, s in profile.stacks()}
    assert found == {
        "step/linear": 3,
        "step/linear/mm": 1,
        "step/ne": 2,
        "step/linear/mm/kernel": 10,
    }
