"""Sends a program an operation that changes what it serves, and waits for the trials."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from hotplug.control import client
from hotplug.control.answers import Answers
from hotplug.control.client import Program


def send(program: Program, op: str, args: Mapping[str, Any]) -> Answers:
    """Ask every process, and have those that start meanwhile catch up."""
    exchange = client.ask(program, op, args)
    if late := client.new_processes(program, program.workers):
        client.ask(program.only(late), "catch-up")
    return exchange


def on_trial(answers: Answers, name: str | None) -> set[str]:
    """Return the plugins that are on trial in any process, or of them only `name`."""
    plugins = (plugin for result in answers.results.values() for plugin in result["plugins"])
    return {each["name"] for each in plugins if each.get("trial") and name in (None, each["name"])}


def await_verdicts(
    program: Program, name: str | None, until: Callable[[], bool] = lambda: False
) -> Answers:
    """Wait in every process. If a server replaces them all meanwhile, wait in the new ones."""
    while True:
        with client.Exchange(program, "await-verdicts", {"name": name}) as exchange:
            while not exchange.is_over:
                if until():
                    exchange.end()
                exchange.read(0.1)
        successors = client.new_processes(program, program.workers)
        if exchange.results or exchange.faults or not successors:
            return exchange
        program = program.only(successors)
