"""Edits a copy of an installed package, and compares a patched process with a fresh one.

    python tests/patching/oracle/run.py PACKAGE EDITS SEED

Each edit is tried in a fork of one process that has used the package, on top of a patch that has
moved the file's lines. It prints one JSON object for each edit. The outcome "kept results" means
that the patch is right, but that objects which the old code had made, such as a cache, changed an
answer.
"""

import importlib.util
import json
import logging
import os
import py_compile
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import edits
import workloads

import hotplug


def covered_lines(package, folder):
    lines = defaultdict(set)

    def note(frame, event, argument):
        if frame.f_code.co_filename.startswith(folder):
            lines[frame.f_code.co_filename].add(frame.f_lineno)
            return note
        return None

    workloads.results_of(package)
    sys.settrace(note)
    workloads.results_of(package)
    sys.settrace(None)
    return lines


def fresh(package, folder):
    command = [sys.executable, "-B", workloads.__file__, package]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": folder}, capture_output=True)
    return json.loads(done.stdout) if done.returncode == 0 else None


def results_when_unused(package, host, path, original):
    """Patch a new import of the package, which holds no results of the old code yet."""
    data, names = path.read_bytes(), list(workloads.modules_of(package))
    path.write_bytes(original)
    for name in names:
        del sys.modules[name]
    for name in names:
        importlib.import_module(name)
    host.sync()
    path.write_bytes(data)
    host.sync()
    return workloads.results_of(package)


def outcome_of(package, host, folder, path, data, before):
    """Apply one edit in this process, and say how that went."""
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    path.write_bytes(b"\n" + (original := path.read_bytes()))
    host.sync()
    moved = workloads.code_of(package)
    logging.getLogger("hotplug").addHandler(handler)
    path.write_bytes(data)
    host.sync()
    (status,) = host.status().patches
    if any("internal error" in each for each in warnings):
        return "wrong", warnings
    if status.problem:
        is_untouched = workloads.observe(package) == {"results": before, "code": moved}
        return "refused" if is_untouched else "wrong", status.problem.message
    # Python would take the old bytecode for an edit of the same size within the same second.
    Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)
    if (expected := fresh(package, folder)) is None:
        return "endless", None
    actual, has_warned = workloads.observe(package), bool(warnings)
    both = actual["code"].keys() & expected["code"].keys()
    differing = [name for name in both if actual["code"][name] != expected["code"][name]]
    if differing or actual["results"] != expected["results"]:
        pairs = zip(actual["results"], expected["results"], strict=False)
        details = differing or [(a[:200], b[:200]) for a, b in pairs if a != b][:1]
        if differing or results_when_unused(package, host, path, original) != expected["results"]:
            return "wrong", details
        return "kept results, warned" if has_warned else "kept results", details
    return "same" if actual["results"] == before else "same, and changed", None


def main(package, count, seed, folder):
    installed = Path(importlib.util.find_spec(package).origin).parent
    shutil.copytree(installed, f"{folder}/{package}", ignore=shutil.ignore_patterns("*.pyc"))
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = False
    covered, dice = covered_lines(package, folder), random.Random(seed)
    before, names = workloads.results_of(package), sorted(covered)
    assert not [each for each in before if re.match(r"\w+(Error|Exception)\(", each)], before
    sys.dont_write_bytecode = True
    options = {"patch": [folder], "watch": False, "control": False, "group": None}
    host = hotplug.Host(tempfile.mkdtemp(dir=folder), **options).start()
    while count:
        (name,) = dice.choices(names, [len(covered[each]) for each in names])
        original = (path := Path(name)).read_bytes()
        if not (edit := edits.edited(original, covered[name], dice)):
            continue
        if not (child := os.fork()):
            signal.alarm(100)
            outcome, why = outcome_of(package, host, folder, path, edit[1], before)
            report = {"outcome": outcome, "edit": f"{path.name}: {edit[0]}", "why": why}
            print(json.dumps(report), flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, (name, edit[0])
        path.write_bytes(original)
        py_compile.compile(name)
        count -= 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), os.path.realpath(temporary))
