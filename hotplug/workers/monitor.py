"""Reports the workers that cannot speak for themselves: dying, unreachable, or forked from C."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time

from hotplug.base import log
from hotplug.base.errors import HotplugError, Problem
from hotplug.base.text import some
from hotplug.concurrency import threads
from hotplug.control import discovery, supervisors
from hotplug.control.server import signature_ops
from hotplug.control.server.endpoint import Endpoint
from hotplug.host.engine import Engine, Service
from hotplug.host.state.status import HostStatus
from hotplug.workers import exits, supervisor

_CHECK_EVERY = 1.0
_IN_DOUBT_FOR = 10.0
_ALREADY_DOOMED = 3.0
"""A worker that dies within this time of a reload may have loaded its plugins before it."""


class WorkerMonitor(Service):
    """A service that adds the problems of this process's workers to its status and its commands."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._endpoint = engine, engine.service(Endpoint)
        self._first = supervisors.of_pid(os.getpid())
        """This process made the service, which its forks share."""
        self._accounted_for: set[int] = set()
        self._unknown: set[int] = set()
        self._c_forks: set[int] = set()
        self._has_logged_deaths = False
        self._doubt: tuple[Problem | None, float] = (None, 0.0)
        engine.worker_problems, engine.amend_status = self._problems, self._amend
        engine.all_workers_dying = self.all_dying
        self._endpoint.has_reached_workers = self._have_obeyed

    def after_fork(self) -> None:
        self._c_forks = set()

    def follow(self) -> None:
        """Begin the periodic checks. Children that exist by now have nothing of this host."""
        self._accounted_for = _children() or set()
        self._engine.every(_CHECK_EVERY, self._check)

    def doubt(self, problem: Problem | None) -> None:
        """In a worker that replaces dying ones, call nothing live before the app has loaded."""
        self._doubt = (problem, time.monotonic() + _IN_DOUBT_FOR)

    def all_dying(self) -> Problem | None:
        """Return the problem if no worker survives, and this process serves nothing itself."""
        problem = exits.problem_of(deaths := exits.recent_deaths())
        return problem if problem and self._has_no_survivor(deaths) else None

    def _problems(self) -> list[Problem]:
        return list(filter(None, [exits.problem_of(exits.recent_deaths()), *self._out_of_reach()]))

    def _amend(self, status: HostStatus) -> HostStatus:
        plugins = status.plugins
        if fatal := self.all_dying() or self._inherited_problem():
            plugins = [
                dataclasses.replace(plugin, state="failed", problem=fatal)
                if plugin.state == "live" and not plugin.wraps
                else plugin
                for plugin in plugins
            ]
        return dataclasses.replace(status, plugins=plugins)

    def _inherited_problem(self) -> Problem | None:
        problem, until = self._doubt
        is_current = time.monotonic() < until
        return problem if is_current and not signature_ops.has_app(self._engine) else None

    def _have_obeyed(self, is_reload: bool) -> bool:
        """Whether a command that has worked here can be said to have worked for the workers."""
        return not self._out_of_reach() and not (is_reload and self._go_on_dying())

    def _go_on_dying(self) -> bool:
        """If all workers have been dying, wait to see whether the next ones survive.

        The first survivor may be older than the last death, which the status reports until it is
        past. So the wait is for that.
        """
        doomed_until = time.time() + _ALREADY_DOOMED
        if not ((deaths := exits.recent_deaths()) and self._has_no_survivor(deaths)):
            return False
        while deaths := exits.recent_deaths():
            if deaths[-1].time > doomed_until and exits.problem_of(deaths):
                return True
            if self._engine.is_stopping():
                return True
            threads.sleep(0.1)
        return False

    def _has_no_survivor(self, deaths: list[exits.Death]) -> bool:
        if signature_ops.has_app(self._engine):
            return False
        proven = max(deaths[0].time - _ALREADY_DOOMED, time.time() - exits.calm_after(deaths))
        others = []
        with contextlib.suppress(HotplugError):
            others = [each for each in discovery.running() if each.pid != os.getpid()]
        program = self._endpoint.program
        return not any(each.program == program and each.started < proven for each in others)

    def _out_of_reach(self) -> list[Problem]:
        problems = []
        is_reporter = self._first.pid == os.getpid() or self._endpoint.parent is None
        pids = list(filter(supervisor.is_fork, self._endpoint.unreachable.pids()))
        if pids and (is_reporter or not self._first.is_running()):
            problems.append(_unreachable(pids))
        if pids := sorted(filter(supervisor.is_fork, self._c_forks)):
            problems.append(_forked_from_c(pids))
        return problems

    def _check(self) -> None:
        self._find_c_forks()
        problem = exits.problem_of(exits.recent_deaths())
        if problem and not self._has_logged_deaths:
            log.error(f"the program has a problem: {problem.message}")
        self._has_logged_deaths = problem is not None

    def _find_c_forks(self) -> None:
        """A child counts once two checks have seen it, as it may have been about to `exec`."""
        if (children := _children()) is None:
            return
        new = children - self._accounted_for
        unknown = {pid for pid in new if pid not in exits.forked and supervisor.is_fork(pid)}
        if found := unknown & self._unknown:
            log.warning(_forked_from_c(sorted(found)).message)
        self._c_forks = (self._c_forks & children) | found
        self._unknown = unknown - found
        self._accounted_for = children - self._unknown


def _children() -> set[int] | None:
    """Return the main thread's children. Only Linux says, and only with a descriptor to spare."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as file:
            return set(map(int, file.read().split()))
    except OSError:
        return None


def _unreachable(pids: list[int]) -> Problem:
    return Problem(
        "restart-needed",
        f"the worker with pid {some(pids)} has no control socket, so it gets no "
        "command; it catches up once it can open one, and the program's log says what it lacks; "
        "otherwise restart it",
    )


def _forked_from_c(pids: list[int]) -> Problem:
    return Problem(
        "restart-needed",
        f"pid {some(pids)} was forked from C, unknown to Python, so its plugins follow no save or "
        "command; have the server load the app after it forks (as uWSGI's --lazy-apps does), or "
        "pass --no-workers if that process calls no plugins",
    )
