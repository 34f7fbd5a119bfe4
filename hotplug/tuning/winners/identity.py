"""What a winner is keyed on: its source, the reference's source, and the machine."""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import platform
import sys

from hotplug.base import hardware as devices
from hotplug.hooks.model.provider import Provider, owner_of
from hotplug.hooks.model.spec import Spec
from hotplug.loading.generation import Generation


def sources(provider: Provider) -> dict[str, str]:
    """The SHA-256 of a plugin, and of every unit that it has imported."""
    reach = provider.import_closure() if isinstance(provider, Generation) else []
    return {generation.name: generation.unit.sha256 for generation in reach}


def has_sources(provider: Provider, wanted: dict[str, str]) -> bool:
    """Whether a plugin's sources are the `wanted` ones.

    A unit that it has not imported yet counts too: an installed package may import that later.
    """
    known = sources(provider)
    units = provider.scope.units if isinstance(provider, Generation) else {}
    later = {name: units[name].sha256 for name in wanted if name in units}
    return later | known == wanted


def reference(spec: Spec) -> str:
    owner = owner_of(spec.body)
    if not isinstance(owner, Generation):
        return spec.digest
    helpers = sorted(item for item in sources(owner).items() if item[0] != owner.name)
    return hashlib.sha256(ascii((spec.digest, helpers)).encode()).hexdigest()


@functools.cache
def machine() -> str:
    """Describe the hardware and Python. The host name is left out, so replicas share winners."""
    python = "{} {}.{}{}".format(
        platform.python_implementation(), *sys.version_info[:2], getattr(sys, "abiflags", "")
    )
    cpu = _field("/proc/cpuinfo", "model name", "CPU part") or platform.processor()
    parts = [f"{platform.system()} {platform.machine()}", cpu, f"{devices.cpus()} CPUs"]
    if count := devices.gpus():
        gpu_files = glob.glob("/proc/driver/nvidia/gpus/*/information")
        parts += [f"{count} GPUs", *sorted({_field(path, "Model") for path in gpu_files})]
    return ", ".join(filter(None, [*parts, python]))


def _field(path: str, *names: str) -> str:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        for line in file:
            name, _, value = line.partition(":")
            if name.strip() in names:
                return value.strip()
    return ""
