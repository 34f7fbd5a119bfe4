"""Turns the values of `--on` into a list of machines."""

from __future__ import annotations

from collections.abc import Sequence

from hotplug.base.errors import UsageError
from hotplug.fleet.transports import k8s, ray, ssh
from hotplug.fleet.transports.machine import Machine, Options

_TRANSPORTS = {"ssh": ssh.machines, "k8s": k8s.machines, "ray": ray.machines}


def machines(targets: Sequence[str], options: Options) -> list[Machine]:
    """List the machines in the order given, each once. Raises `HotplugError`."""
    parsed = [_parse(target) for target in targets]
    if (options.namespace or options.container) and not any(kind == "k8s" for kind, _ in parsed):
        raise UsageError("--namespace and --container go with --on k8s:SELECTOR")
    if (command := options.remote_command) is not None and command[:1] in ("", "-", "+"):
        raise UsageError(f"--remote-command takes the path of hotplug there, not {command!r}")
    if len({rest for kind, rest in parsed if kind == "ray"}) > 1:
        raise UsageError("one command reaches one Ray cluster; run it once for each")
    found = (machine for kind, rest in parsed for machine in _TRANSPORTS[kind](rest, options))
    return list({machine.name: machine for machine in found}.values())


def _parse(target: str) -> tuple[str, str]:
    kind, _, rest = target.partition(":")
    if kind not in _TRANSPORTS or not rest.strip():
        raise UsageError(
            f"--on and HOTPLUG_ON take ssh:HOST,HOST or k8s:SELECTOR or ray:ADDRESS, not {target!r}"
        )
    return kind, rest
