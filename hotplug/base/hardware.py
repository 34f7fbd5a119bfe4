"""Counts the process's CPUs and GPUs, without importing a GPU library."""

from __future__ import annotations

import glob
import itertools
import os

_DEVICES = "/dev"
_AMD_NODES = "/sys/class/kfd/kfd/topology/nodes"


def cpus() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def gpus() -> int:
    """Count the NVIDIA and AMD devices that this process can see."""
    nvidia = len(glob.glob(f"{_DEVICES}/nvidia[0-9]*"))
    amd = sum(map(_is_gpu_node, glob.glob(f"{_AMD_NODES}/*/gpu_id")))
    return _visible(nvidia, "CUDA") + min(_visible(amd, "ROCR"), _visible(amd, "HIP"))


def _is_gpu_node(path: str) -> bool:
    try:
        with open(path, encoding="ascii") as file:
            return file.read().strip() != "0"
    except (OSError, ValueError):
        return False


def _visible(present: int, runtime: str) -> int:
    """Apply `*_VISIBLE_DEVICES`. A runtime reads that up to the first entry that is no device."""
    listed = os.environ.get(f"{runtime}_VISIBLE_DEVICES")
    if listed is None:
        return present
    named = itertools.takewhile(lambda item: item.strip()[:1].isalnum(), listed.split(","))
    return min(present, len(list(named)))
