"""uWSGI's master, which loads the app and then forks from C, unknown to Python.

It may fork at any moment without holding the GIL, and a worker whose GIL belonged to another thread
would hang. So the master only loads the plugins, and has no threads afterwards. Its workers then
follow changes as siblings, from uWSGI's own hook.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hotplug.base import log

_after_fork: list[Callable[[], None]] = []
_apps_hook: Callable[[], object] | None = None


def _api() -> Any:
    """Return the module that uWSGI builds into its interpreter, if this is that."""
    module = sys.modules.get("uwsgi")
    return module if hasattr(module, "worker_id") else None


def is_master() -> bool:
    """Whether uWSGI has yet to fork. With `--lazy-apps` it has, before it loads the app."""
    api = _api()
    return bool(api) and not (api.worker_id() or api.mule_id() or api.i_am_the_spooler())


def warn_if_threads_are_off() -> None:
    if (api := _api()) and not getattr(api, "has_threads", True):
        log.warning(
            "uWSGI lets no thread run between requests, so saves and commands are not followed; "
            "start it with --enable-threads"
        )


def after_fork(action: Callable[[], None]) -> None:
    """Run `action` in each worker, before the app's own `post_fork_hook`."""
    global _apps_hook
    if not _after_fork:
        api = _api()
        _apps_hook = vars(api).get("post_fork_hook")
        vars(api)["post_fork_hook"] = _post_fork
        api.__class__ = _Api
    _after_fork.append(action)


class _Api(ModuleType):
    """The `uwsgi` module, whose one hook is set by the app or `uwsgidecorators` at any time.

    uWSGI reads the module's dict, where it finds ours. Python code gets and sets the app's.
    """

    @property
    def post_fork_hook(self) -> Callable[[], object]:
        if _apps_hook is None:
            raise AttributeError("module 'uwsgi' has no attribute 'post_fork_hook'")
        return _apps_hook

    @post_fork_hook.setter
    def post_fork_hook(self, hook: Callable[[], object] | None) -> None:
        global _apps_hook
        _apps_hook = hook


def _post_fork() -> None:
    for action in _after_fork:
        try:
            action()
        except Exception:
            log.internal_error("starting the host of a uWSGI worker")
    if _apps_hook:
        _apps_hook()
