"""Names processes in JSON and in messages. A process is known by its machine and its pid.

An identity is any mapping with "pid" and, under `--on`, "machine". Where the pid is `None`, it
stands for a whole machine.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from hotplug.base.text import some

Identity = Mapping[str, Any]


def of(entry: Identity) -> dict[str, Any]:
    """Return only the fields of an entry that say which process it is about."""
    machine = entry.get("machine")
    return {"pid": entry["pid"]} | ({"machine": machine} if machine else {})


def named(process: Identity, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return an entry that begins with a process's identity, whatever the entry itself claims."""
    return {**process, **entry, **process}


def key(entry: Identity) -> tuple[str, int]:
    return entry.get("machine") or "", entry["pid"] or 0


def label(entry: Identity) -> str:
    """Name one process, as "pid 7" or "web1 (pid 7)"."""
    return listed([entry])


def listed(group: Iterable[Identity], everyone: Iterable[Identity] = ()) -> str:
    """Name some processes. A machine's name stands for all that it has among `everyone`."""
    pids: dict[str, list[int]] = {}
    for machine, pid in map(key, group):
        pids.setdefault(machine, []).extend([pid] if pid else [])
    if "" in pids:
        return f"pid {some(pids[''])}"
    sizes = Counter(entry["machine"] for entry in everyone if entry["pid"])
    return some(
        machine if len(own) in (0, sizes[machine]) else f"{machine} (pid {some(own)})"
        for machine, own in pids.items()
    )


def place(group: list[Any], everyone: Iterable[Identity] = ()) -> str:
    """Say where something is, as "in pid 7, 8" or "on web1, web2"."""
    return f"{'on' if group[0].get('machine') else 'in'} {listed(group, everyone)}"
