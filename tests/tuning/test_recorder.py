import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotplug import HotplugError, Recorder, UsageError


@pytest.fixture
def recorder():
    made = Recorder()
    for workload, times in {(8, 8): (1.0, 1.01, 1.02), (64, 64): (9.0, 5.0, 7.0)}.items():
        for tile, seconds in zip((16, 32, 64), times, strict=True):
            made.record(workload, "tiled", {"tile": tile}, seconds)
        made.record(workload, "plain", None, 2.0)
    return made


def read(path):
    return json.loads(path.read_text())


def test_every_record_is_kept_and_the_latest_counts(recorder):
    recorder.record((8, 8), "plain", {}, 0.5)
    assert len(recorder.records()) == 9
    workload, strategy, config, measurement = recorder.records()[0]
    assert (workload, strategy, config, measurement.seconds) == ((8, 8), "tiled", {"tile": 16}, 1)
    assert recorder.best_strategies()[8, 8].strategy == "plain"


def test_configs_within_the_tolerance_are_all_best(recorder):
    assert recorder.best_configs() == {
        (8, 8): {"tiled": [{"tile": 16}, {"tile": 32}], "plain": [{}]},
        (64, 64): {"tiled": [{"tile": 32}], "plain": [{}]},
    }
    assert recorder.config_counts()["tiled"] == [
        ({"tile": 32}, 2),
        ({"tile": 16}, 1),
        ({"tile": 64}, 0),
    ]
    recorder.tolerance = 0
    assert recorder.best_configs()[8, 8]["tiled"] == [{"tile": 16}]


def test_summaries(recorder):
    assert recorder.summary() == "(8, 8): tiled(tile=16)  1 s\n(64, 64): plain  2 s"
    detailed = recorder.summary(detailed=True)
    assert "tiled(tile=32)  1.01 s  (best config)" in detailed
    assert "tile=32: 2 of 2" in detailed
    assert Recorder().summary(detailed=True) == "no records"
    recorder.record("\x1b[2J", "plain", None, 1)
    assert "\x1b" not in recorder.summary(detailed=True)


def test_files_have_only_the_best_configs_unless_all_are_asked_for(recorder, tmp_path):
    recorder.write(tmp_path / "new")
    assert {p.name for p in (tmp_path / "new").iterdir()} == {
        "tiled.json",
        "plain.json",
        "best.json",
    }
    assert [r["config"]["tile"] for r in read(tmp_path / "new/tiled.json")["records"]] == [
        16,
        32,
        32,
    ]
    best = read(tmp_path / "new/best.json")
    assert best["version"] == 1
    assert [(r["workload"], r["strategy"]) for r in best["best"]] == [
        ([8, 8], "tiled"),
        ([64, 64], "plain"),
    ]
    recorder.write(tmp_path / "new", all=True)
    assert len(read(tmp_path / "new/tiled.json")["records"]) == 6


HOSTILE = ["best", "Best", "../up", "a/b", "a_b", "A_B", "", ".", "-rf", "x" * 400, "\0", "\ud800"]


@pytest.mark.long
@given(st.sets(st.sampled_from(HOSTILE) | st.text(max_size=4), min_size=1, max_size=4))
def test_any_name_gets_a_file_of_its_own_inside_the_folder(tmp_path_factory, names):
    folder, recorder = tmp_path_factory.mktemp("names"), Recorder()
    for name in names:
        recorder.record(1, name, None, 1.0)
    recorder.write(folder)
    assert len({path.name.lower() for path in folder.iterdir()}) == len(names) + 1
    assert {read(p)["strategy"] for p in folder.iterdir() if p.name != "best.json"} == names


@pytest.mark.parametrize(
    "arguments",
    [([1], "a", None, 1), (1, 2, None, 1), (1, "a", 3, 1), (1, "a", {}, float("nan"))],
)
def test_a_bad_record_is_refused(arguments):
    with pytest.raises(UsageError):
        Recorder().record(*arguments)


def test_a_bad_tolerance_or_folder_is_explained(recorder, tmp_path):
    with pytest.raises(UsageError, match="fraction"):
        Recorder(-1)
    (tmp_path / "file").touch()
    with pytest.raises(HotplugError, match="choose another folder"):
        recorder.write(tmp_path / "file")
