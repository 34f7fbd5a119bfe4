"""What the process has to compute with, found without importing a GPU library."""

from __future__ import annotations

import glob
import os


def cpus() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def gpus() -> int:
    """NVIDIA and AMD devices that this process can see."""
    nvidia = len(glob.glob("/dev/nvidia[0-9]*"))
    amd = sum(map(_is_gpu_node, glob.glob("/sys/class/kfd/kfd/topology/nodes/*/gpu_id")))
    return _visible(nvidia, "CUDA_VISIBLE_DEVICES") + _visible(amd, "ROCR_VISIBLE_DEVICES")


def _is_gpu_node(path: str) -> bool:
    try:
        with open(path, encoding="ascii") as file:
            return file.read().strip() != "0"
    except (OSError, ValueError):
        return False


def _visible(present: int, variable: str) -> int:
    listed = os.environ.get(variable)
    if listed is None:
        return present
    return min(present, sum(item.strip() not in ("", "-1") for item in listed.split(",")))
