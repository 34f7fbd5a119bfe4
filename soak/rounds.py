"""One round of the soak: mischief, a restart of the second run, and a wait for what is on disk."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import clients
import faults
from editor import Editor, done
from served import Broken, Served

_BETWEEN_CLIENTS = 3


class Rounds:
    """Drives two runs of the program, which share the plugins and the state folder.

    The lasting run shows whether anything grows. The other is killed in each round.
    """

    def __init__(self, lasting: Served, restarted: Served, seed: int) -> None:
        self._lasting, self._restarted = lasting, restarted
        self._editor, self._random = Editor(lasting, seed), random.Random(seed)
        self._scraper = clients.Scraper(lasting)

    def play(self, seconds: float, fault, is_measured: bool) -> None:
        lasting = self._lasting
        calls, stored = lasting.calls(), dict(self._editor.expected)
        with fault(lasting) if fault else contextlib.nullcontext():
            self._make_mischief(seconds, fault not in faults.STOPPING_COMMANDS, is_measured)
            if fault is faults.hung_load:
                self._settle(lasting)  # It must hold up no other plugin.
        self._settle(lasting)
        self._restart_on_bad_files(stored)
        self._settle(lasting, self._restarted)
        lasting.wait_until(
            lambda: all(count > calls.get(key, 0) for key, count in lasting.calls().items()),
            "every thread and task to go on",
        )

    def _make_mischief(self, seconds: float, commands_work: bool, is_measured: bool) -> None:
        until = time.monotonic() + seconds

        def visit() -> None:
            self._scraper.scrape(commands_work)
            while time.monotonic() < until:
                clients.visit(self._lasting, self._random, commands_work, is_measured)
                time.sleep(max(0, min(_BETWEEN_CLIENTS, until - time.monotonic())))

        def kill() -> None:
            time.sleep(self._random.uniform(0, min(seconds, 3)))
            try:
                self._restarted.check()
            finally:
                self._restarted.kill()  # Or else its log would lose the lines that explain a fault.

        with ThreadPoolExecutor() as pool:
            others = [pool.submit(each) for each in (visit, kill, self._editor.install)]
            while time.monotonic() < until:
                self._save_once()
            for other in others:
                other.result()

    def _save_once(self) -> None:
        """Most saves get the time to end their trial. The others are overtaken by the next."""
        editor, lasting = self._editor, self._lasting
        editor.step()
        is_awaited = not editor.has_bad_files and self._random.random() < 0.7
        until = time.monotonic() + (3 if is_awaited else self._random.uniform(0, 0.3))
        while time.monotonic() < until and not (is_awaited and lasting.shows(editor.expected)):
            time.sleep(0.02)
        lasting.check()

    def _restart_on_bad_files(self, stored: dict[str, int]) -> None:
        """The start must serve good source, and none older than what served a round ago."""
        rejections = self._lasting.events("rejected")
        if self._random.random() < 0.5:
            self._editor.break_calls()
            self._lasting.wait_until(
                lambda: self._lasting.events("rejected") > rejections, "a rejection"
            )
        else:
            self._editor.break_load(self._random.choice(["a", "c", "_shared", "config", "data"]))
        self._restarted.start()
        [report] = self._restarted.latest.values()
        if any(stamp < stored.get(file, 0) for file, stamp in report["seen"].items()):
            raise Broken(f"a restart serves {report['seen']}, though {stored} had served")
        done["restart"] += 1

    def _settle(self, *runs: Served) -> None:
        self._editor.mend()
        expected = self._editor.expected
        for run in runs:
            run.wait_until(lambda run=run: run.shows(expected), f"{expected}, which is on disk")
