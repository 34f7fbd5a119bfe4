"""Leads a running program through one tuning. `control/server/tuning_ops.py` has the other side."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Hashable
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from hotplug.base.errors import HotplugError
from hotplug.cli import output, remote
from hotplug.cli.remote import ProcessInfo, Program
from hotplug.control import client
from hotplug.tuning import forms
from hotplug.tuning.racing import inputs
from hotplug.tuning.results import Tuning


def tune(program: Program, hook: str, seconds: float, options: dict[str, Any]) -> Tuning:
    result = Tuning(hook, options["tolerance"])
    request = {"step": "capture", "hook": hook, "seconds": seconds, "options": options}
    with _Bar() as bar, client.Exchange(program, "tune", request) as holding:
        captured = _capture(holding, bar, seconds)
        result.notes += dict.fromkeys(p for found in captured.values() for p in found["problems"])
        if not any(found["calls"] for found in captured.values()):
            raise HotplugError(
                f"the program did not call {hook} in {seconds:g} s, so there is nothing to race "
                "on; give it some work meanwhile, or wait longer with -d"
            )
        unsaved = _race(_share(captured, options["max_workloads"], result), result, bar)
        holding.end()
        list(holding)  # Wait for the end, so that the next tuning finds this one over.
    if not result.winners:
        raise HotplugError("\n  ".join([f"{hook} was not tuned:", *result.notes]))
    _spread(program, unsaved, result)
    return result


def _capture(holding: client.Exchange, bar: _Bar, seconds: float) -> dict[ProcessInfo, Any]:
    latest: dict[ProcessInfo, Any] = {}
    began = time.monotonic()

    def is_done(worker: ProcessInfo) -> bool:
        is_over = worker in holding.failures or worker in holding.results
        return is_over or "workloads" in latest.get(worker, ())

    while not all(map(is_done, holding.program.workers)):
        latest.update(holding.read(0.1))
        if latest:
            calls = sum(found["calls"] for found in latest.values())
            bar.show("copying inputs", time.monotonic() - began, seconds, f"{calls:,} calls")
    captured = {worker: found for worker, found in latest.items() if "workloads" in found}
    if not captured:
        holding.check()
        raise HotplugError("the program stopped before its inputs had been copied")
    return captured


def _share(
    captured: dict[ProcessInfo, Any], most: int, result: Tuning
) -> dict[ProcessInfo, list[Hashable]]:
    """Give each workload to the first process that has seen it, so that it is raced once."""
    owners: dict[Hashable, ProcessInfo] = {}
    for worker, found in captured.items():
        for workload in found["workloads"]:
            owners.setdefault(forms.stored(workload), worker)
    if len(owners) > most and inputs.too_many(most) not in result.notes:
        result.notes.append(inputs.too_many(most))
    shares: dict[ProcessInfo, list[Hashable]] = {}
    for workload, worker in list(owners.items())[:most]:
        shares.setdefault(worker, []).append(workload)
    return shares


def _race(shares: dict[ProcessInfo, list[Hashable]], result: Tuning, bar: _Bar) -> list[Any]:
    """Race in one process after another. Return the winners that the cache could not take."""
    total, done, unsaved = sum(map(len, shares.values())), 0, []
    for worker, workloads in shares.items():
        bar.show("racing", done, total, f"{done} of {total} workloads")
        request = {"step": "race", "workloads": workloads}
        with remote.InterruptibleExchange(Program([worker]), "tune", request) as exchange:
            for _ in exchange:
                done += 1
                bar.show("racing", done, total, f"{done} of {total} workloads")
        for found in exchange.results.values():
            result.absorb(found)
            unsaved += found["unsaved"]
        result.notes += [f"pid {worker.pid}: {why}" for why in exchange.failures.values()]
        if exchange.is_ending:
            break
    return unsaved


def _spread(program: Program, unsaved: list[Any], result: Tuning) -> None:
    with contextlib.suppress(HotplugError):
        program = remote.choose(str(program.pid))  # It may have new workers by now.
    exchange = remote.ask(program, "tune", {"step": "refresh", "unsaved": unsaved})
    for worker, why in exchange.failures.items():
        if worker not in exchange.ended:
            result.notes.append(f"pid {worker.pid} has not taken up the winners yet: {why}")


class _Bar(contextlib.AbstractContextManager["_Bar"]):
    """A progress bar on a terminal; elsewhere, one line as each stage begins."""

    def __init__(self) -> None:
        self._console = output.console(stderr=True)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[detail]}"),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
        )
        self._task = self._progress.add_task("", detail="")
        self._stage = ""

    def __exit__(self, *_: object) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def show(self, stage: str, done: float, total: float, detail: str) -> None:
        if stage != self._stage:
            self._stage = stage
            self._progress.reset(self._task, description=stage, total=total, detail=detail)
            if self._console.is_terminal:
                self._progress.start()
            else:
                output.note(f"{stage}...")
        self._progress.update(self._task, completed=done, detail=detail)
