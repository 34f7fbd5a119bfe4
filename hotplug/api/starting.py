"""The order in which a host's parts start, in the first process and in a spawned worker."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hotplug.api import forks, spawning
from hotplug.base import threads
from hotplug.control.post import Post
from hotplug.host import orders
from hotplug.host.engine import Engine
from hotplug.instruments import points
from hotplug.tuning.router import Router

if TYPE_CHECKING:
    from hotplug.api.host import Host


def start(host: Host, engine: Engine) -> None:
    forks.track(host)
    if host.settings.workers:
        spawning.prepare()
    post = engine.service(Post)  # first, so that it stops last and instruments can still reply
    post.name, post.status = host.name, host.status
    engine.service(Router)
    points.declare(engine)
    if host.loads_only or spawning.is_fork_server():
        engine.lives.runs_jobs = False
        engine.start(follow=False)
    elif parcel := spawning.claim(host):
        _start_worker(engine, post, parcel)
    else:
        engine.start()
        post.open()


def _start_worker(engine: Engine, post: Post, parcel: spawning.Parcel) -> None:
    post.program, post.cwd, post.parent = parcel.program, parcel.cwd, parcel.parent
    post.warns = parcel.parent is not None
    post.inherited = orders.summary(parcel.orders.disabled, parcel.orders.rollbacks)
    engine.lives.is_first_process, engine.lives.runs_jobs = False, parcel.runs_jobs
    lent = orders.adopt(engine, parcel.orders)
    engine.start()
    orders.take_back(engine, lent)
    post.open()
    if post.parent:
        from hotplug.control.catching_up import catch_up

        threads.spawn("catch-up", lambda: catch_up(engine))
