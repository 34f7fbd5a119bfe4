"""`--on k8s:app=shop`, through the user's kubectl and its current context."""

from __future__ import annotations

import functools
import json
import re
import subprocess
from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.fleet.transports.machine import Machine, Options, ProcessLink, last_line

_LIST_TIMEOUT = 30.0
_POD_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


def machines(selector: str, options: Options) -> list[Machine]:
    namespace = [f"--namespace={options.namespace}"] if options.namespace else []
    container = [f"--container={options.container}"] if options.container else []
    command = options.remote_command or "hotplug"
    found = []
    for pod in _running_pods(selector, namespace):
        arguments = ["kubectl", "exec", "-i", *namespace, *container, pod, "--", command, "relay"]
        found.append(Machine(pod, command, functools.partial(ProcessLink, arguments)))
    return found


def _running_pods(selector: str, namespace: list[str]) -> list[str]:
    listing = _kubectl("get", "pods", *namespace, f"--selector={selector}", "--output=json")
    try:
        names = [pod["metadata"]["name"] for pod in json.loads(listing)["items"] if _runs(pod)]
        if not all(map(_POD_NAME.fullmatch, names)):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError):
        raise HotplugError("what `kubectl get pods` printed is not a list of pods") from None
    if not names:
        raise HotplugError(
            f"no running pod fits {selector!r}; check it, --namespace and kubectl's context"
        )
    return names


def _runs(pod: dict[str, Any]) -> bool:
    """A pod that is being deleted is still "Running", but it is about to go."""
    return pod["status"].get("phase") == "Running" and not pod["metadata"].get("deletionTimestamp")


def _kubectl(*arguments: str) -> bytes:
    try:
        done = subprocess.run(
            ["kubectl", *arguments], capture_output=True, timeout=_LIST_TIMEOUT, check=False
        )
    except OSError as error:
        raise HotplugError(f"cannot run kubectl here ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise HotplugError(f"kubectl has not listed the pods within {_LIST_TIMEOUT:g} s") from None
    if done.returncode:
        raise HotplugError(f"kubectl cannot list the pods ({last_line(done.stderr)})")
    return done.stdout
