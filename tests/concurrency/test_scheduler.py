"""The scheduler by itself, with a clock that the test moves."""

import math

import pytest

from hotplug.concurrency.scheduler import Scheduler, Wait, Wakeup


@pytest.fixture
def now():
    return [0.0]


@pytest.fixture
def scheduler(now):
    return Scheduler(Wakeup(lambda: None), clock=lambda: now[0])


def test_a_task_goes_on_at_its_condition_or_its_deadline(scheduler, now):
    seen, ready = [], []

    def task():
        yield Wait(lambda: ready, 5, "thread")
        seen.append("ready")
        yield Wait(lambda: False, 7)
        seen.append("late")

    scheduler.add(task())
    scheduler.step()
    assert (seen, scheduler.next_deadline(), scheduler.is_busy("thread")) == ([], 5, True)
    ready.append(True)
    scheduler.step()
    assert (seen, scheduler.next_deadline(), scheduler.is_busy("thread")) == (["ready"], 7, False)
    now[0] = 7
    scheduler.step()
    assert (seen, scheduler.next_deadline(), bool(scheduler)) == (
        ["ready", "late"],
        math.inf,
        False,
    )


def test_one_step_runs_the_tasks_that_others_release(scheduler):
    seen = []

    def task(number):
        yield Wait(lambda: len(seen) == number)
        seen.append(number)

    for number in (2, 1, 0):
        scheduler.add(task(number))
    scheduler.step()
    assert seen == [0, 1, 2]


def test_a_periodic_action_outlives_its_errors(scheduler, now, logged):
    runs = []
    scheduler.add(scheduler.every(2, lambda: runs.append(now[0]) or 1 / 0, lambda: len(runs) == 3))
    for now[0] in range(10):
        scheduler.step()
    assert runs == [2, 4, 6] and not scheduler
    assert len([line for line in logged if "ZeroDivisionError" in line]) == 3
    logged.clear()
