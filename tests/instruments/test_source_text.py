"""No instrument quotes a line that did not run."""

import contextlib
import json
import threading
import time
import warnings

import pytest

from hotplug.instruments.profile import summary
from hotplug.instruments.stack.source_text import CHANGED

from support.common import answering, run, wait_until, write
from support.profiles import running
from support.tracing import make_module, traced

JOB = """
KEPT = []

def work(gate):
    return KEPT.append(bytes(200_000)), gate()
"""
RAN = "return KEPT.append(bytes(200_000)), gate()"
EDITS = {
    "none": (JOB, RAN),
    "moved": (f"# A note.\nimport os\n{JOB}\ndef other(): ...\n", RAN),
    "crlf and bom": ("\ufeff" + JOB.lstrip().replace("\n", "\r\n"), RAN),
    "one digit": (JOB.replace("200", "300"), CHANGED),
    "broken": (JOB.replace("gate):", "gate"), CHANGED),
    "emptied": ("", CHANGED),
}


@contextlib.contextmanager
def waiting_in(job):
    gate = threading.Event()
    with running(lambda: job.work(gate.wait)):
        try:
            yield wait_until(lambda: job.KEPT)
        finally:
            gate.set()


def in_stacks(host, job):
    with waiting_in(job):
        threads = host.attach("stacks").result["threads"]
    return next(f["text"] for t in threads for f in t["frames"] if f["function"] == "work")


def in_profile(host, job):
    def texts():
        profile = host.attach("profile", duration=0.05, idle=True).result
        return [h.text for h in summary.hottest_lines(profile) if h.frame.function == "work"]

    with waiting_in(job):
        return wait_until(texts)[0]


def in_trace(host, job):
    (call,) = traced(host, "job:work", lambda: job.work(int), lines=True)
    return call["lines"][0]["text"].strip()


def in_memory(host, job):
    with host.attach("memory", duration=600) as watch:
        job.work(int)
    lines = watch.result["growth"]["lines"]
    return next(line["text"] for line in lines if line["file"] == job.__file__)


@pytest.mark.parametrize("quoted", [in_stacks, in_profile, in_trace, in_memory])
@pytest.mark.long
def test_after_an_edit_the_line_that_ran_is_quoted_or_none(host, tmp_path, monkeypatch, quoted):
    job, found = make_module("job", JOB, tmp_path, monkeypatch), {}
    for name, (text, _) in EDITS.items():
        (tmp_path / "job.py").write_bytes(text.encode())
        job.KEPT.clear()
        found[name] = quoted(host, job)
    assert found == {name: expected for name, (_, expected) in EDITS.items()}


@pytest.mark.parametrize("quoted", [in_stacks, in_profile, in_trace, in_memory])
def test_an_edit_inside_a_lambda_or_generator_expression_changes_its_line(
    host, tmp_path, monkeypatch, quoted
):
    source = JOB.replace("200_000", "sum((lambda: 200_000)() for _ in 'a')")
    job = make_module("job", source, tmp_path, monkeypatch)
    write(tmp_path / "job.py", f"# A note.{source}")
    assert "200_000" in quoted(host, job)
    job.KEPT.clear()
    write(tmp_path / "job.py", source.replace("200", "300"))
    assert quoted(host, job) == CHANGED


@pytest.mark.parametrize("action", ["always", "error"])
def test_comparing_a_file_gives_the_program_no_warning(host, tmp_path, monkeypatch, action):
    job = make_module("job", JOB, tmp_path, monkeypatch)
    write(tmp_path / "job.py", JOB + "def other(n): return n is 1, '\\d'\n")
    with warnings.catch_warnings(record=True, action=action) as given:
        filters = list(warnings.filters)
        assert in_stacks(host, job) == RAN
        assert warnings.filters == filters
    assert given == []


def test_memory_does_not_quote_a_line_on_which_two_generations_differ(host, greet):
    host.write("leak.py", answering("KEPT.append(bytes(900_000))", "KEPT = []"))
    with host.attach("memory", duration=600) as watch:
        host.write("leak.py", answering("KEPT.append(bytes(800_000))", "KEPT = []"))
        greet()
    assert watch.result["growth"]["lines"][0]["text"] == CHANGED


def test_a_template_from_a_file_counts_for_the_line_that_rendered_it(host, tmp_path):
    jinja2 = pytest.importorskip("jinja2")
    write(tmp_path / "page.html", "{% for n in range(60000) %}{{ n * n }}{% endfor %}")
    page = jinja2.Environment(loader=jinja2.FileSystemLoader(tmp_path)).get_template("page.html")

    def view():
        page.render()

    with running(view):
        lines = wait_until(
            lambda: summary.hottest_lines(host.attach("profile", duration=0.3).result)
        )
    assert lines[0].text == "page.render()"


APP = """
import time

def step():
    time.sleep(0.05)

def main():
    while True:
        step()
"""


def texts_in_stacks(folder):
    done = run("stacks", "--json", cwd=folder)
    threads = json.loads(done.stdout)["hosts"][0]["threads"] if done.returncode == 0 else []
    return [frame["text"] for thread in threads[:1] for frame in thread["frames"]]


def test_a_patched_function_shows_its_new_text(launch, tmp_path):
    write(tmp_path / "app.py", APP)
    (tmp_path / "plugins").mkdir()
    launch("serve", "--patch", ".", "app:main")
    wait_until(lambda: texts_in_stacks(tmp_path) == ["step()", "time.sleep(0.05)"])
    write(tmp_path / "app.py", APP.replace("0.05", "0.06"))
    wait_until(lambda: texts_in_stacks(tmp_path) == ["step()", "time.sleep(0.06)"])


def write_two_releases(tmp_path, newer):
    write(tmp_path / newer / "app.py", APP + "main()")
    write(tmp_path / "old/app.py", APP.replace("0.05", "0.06") + "main()")
    write(
        tmp_path / "start.py",
        "import os, sys\nsys.path.insert(0, os.path.abspath('current'))\nimport app",
    )
    (tmp_path / "plugins").mkdir()


def test_a_link_that_now_leads_to_an_older_release_counts_as_a_change(launch, tmp_path):
    write_two_releases(tmp_path, "new")
    (tmp_path / "current").symlink_to("new")
    launch("serve", "start.py")
    wait_until(lambda: texts_in_stacks(tmp_path)[-1:] == ["time.sleep(0.05)"])
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("old")
    wait_until(lambda: texts_in_stacks(tmp_path)[-2:] == ["step()", CHANGED])


def test_a_folder_that_was_swapped_for_an_older_release_counts_as_a_change(launch, tmp_path):
    write_two_releases(tmp_path, "current")
    # The start of a process is known only to a tick of the system's clock.
    wait_until(lambda: time.time() > (tmp_path / "old/app.py").stat().st_ctime + 0.1)
    launch("serve", "start.py")
    wait_until(lambda: texts_in_stacks(tmp_path)[-1:] == ["time.sleep(0.05)"])
    (tmp_path / "current").rename(tmp_path / "new")
    (tmp_path / "old").rename(tmp_path / "current")
    wait_until(lambda: texts_in_stacks(tmp_path)[-2:] == ["step()", CHANGED])
