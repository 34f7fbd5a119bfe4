"""Lets a running Datasette serve the static files and templates of a plugin that comes later.

Datasette looks for each plugin's `static` and `templates` folders once, as it starts, and has no
hook for more. So they are put into its routes and its template loader here.
"""

from __future__ import annotations

import gc
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from hotplug.base.reports import summary
from hotplug.extensions.adopt.plugin import AdoptedPlugin


class _Folder(NamedTuple):
    """A plugin's `static` or `templates` folder."""

    kind: str
    path: str
    package: str

    def patterns(self) -> set[str]:
        """Return the routes under which Datasette serves it, spelt as Datasette does."""
        names = {self.package, self.package.replace("-", "_")}
        return {f"/-/static-plugins/{name}/(?P<path>.*)$" for name in names}


class DatasetteFiles:
    """The folders of the live plugins. The registry's lock guards it."""

    def __init__(self) -> None:
        self._folders: set[_Folder] = set()
        self._failures: dict[_Folder, str] = {}

    def follow(self, plugins: Iterable[AdoptedPlugin]) -> None:
        """Bring every Datasette of this process in line with the plugins of a commit."""
        owners = {folder: hot for hot in plugins for folder in _folders_of(hot)}
        gone, new = self._folders - owners.keys(), owners.keys() - self._folders
        self._folders = set(owners)
        try:
            if gone or new:
                _update(gone, new)
        except Exception as error:  # Another release of Datasette may be built differently.
            self._failures |= dict.fromkeys(new, summary(error))
        for folder in self._failures.keys() & owners.keys():
            owners[folder].unserved = (
                "its static files and templates cannot be added to this Datasette while it runs "
                f"({self._failures[folder]}); restart the program"
            )


def _folders_of(hot: AdoptedPlugin) -> list[_Folder]:
    if hot.folder is None or hot.distribution is None:
        return []
    paths = {kind: os.path.join(hot.folder, kind) for kind in ("static", "templates")}
    name = hot.distribution.name
    return [_Folder(kind, path, name) for kind, path in paths.items() if os.path.isdir(path)]


def _update(gone: set[_Folder], new: set[_Folder]) -> None:
    app: Any = sys.modules.get("datasette.app")
    if not hasattr(app, "DatasetteRouter"):
        return  # Datasette has not started, and will find the folders itself.
    kinds = (app.Datasette, app.DatasetteRouter)
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    for datasette in (each for each in found if isinstance(each, app.Datasette)):
        if environment := _environment_of(datasette):  # One that is being made has none yet.
            _update_templates(environment, _only("templates", gone), _only("templates", new))
    for router in (each for each in found if isinstance(each, app.DatasetteRouter)):
        if _environment_of(router.ds) is None:
            raise LookupError("its template environment is not where it used to be")
        _update_routes(router, app.asgi_static, _only("static", gone), _only("static", new))
        # A router derives routes such as /blog/{slug} from the names of templates.
        router.page_routes = app.DatasetteRouter(router.ds, []).page_routes


def _environment_of(datasette: object) -> Any:
    return vars(datasette).get("jinja_env") or vars(datasette).get(
        "_jinja_env"
    )  # The latter is 1.0's.


def _only(kind: str, folders: set[_Folder]) -> list[_Folder]:
    return sorted(folder for folder in folders if folder.kind == kind)


def _update_routes(router: Any, view: Any, gone: list[_Folder], new: list[_Folder]) -> None:
    replaced = {pattern for folder in (*gone, *new) for pattern in folder.patterns()}
    kept = [route for route in router.routes if route[0].pattern not in replaced]
    added = [(re.compile(pattern), view(each.path)) for each in new for pattern in each.patterns()]
    router.routes = added + kept


def _update_templates(environment: Any, gone: list[_Folder], new: list[_Folder]) -> None:
    loader = environment.loader.loaders[0]
    replaced = {folder.path for folder in (*gone, *new)}
    *kept, default = (path for path in loader.searchpath if path not in replaced)
    loader.searchpath = [*kept, *(folder.path for folder in new), default]
    environment.cache.clear()
