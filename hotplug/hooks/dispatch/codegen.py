"""Generates the functions that run a hook point's implementations for one commit.

Each takes the hook point's arguments by position. `call_builder.py` writes their source.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hotplug.concurrency.event_loop import ProgramLoop
from hotplug.hooks.dispatch.call_builder import CallBuilder, split_wrappers
from hotplug.hooks.model.provider import Impl
from hotplug.hooks.model.spec import Spec

if TYPE_CHECKING:
    from hotplug.hooks.dispatch.routing import Planner


def compile_call(
    spec: Spec, impls: Sequence[Impl], loop: ProgramLoop, planner: Planner | None = None
) -> Callable[..., Any]:
    """Generate a hook point's call. `impls` is in call order, wrappers first.

    The call may keep that very list, so it must not change afterwards.
    If the hook point has `workload=`, `planner` says which strategy answers for which workload.
    """
    if spec.workload is not None:
        return _compile_routed(spec, impls, loop, planner)
    builder = CallBuilder(spec)
    return builder.function(builder.call_all(*split_wrappers(impls)), loop)


def compile_winner(spec: Spec, impl: Impl, config: Mapping[str, object]) -> Callable[..., Any]:
    """Generate the call of one strategy. The reference answers if it raises or returns `None`."""
    builder = CallBuilder(spec._replace(errors="isolate"), config)
    return builder.function(builder.call_all([], [impl]))


def compile_trial(
    spec: Spec, impl: Impl | None, config: Mapping[str, object]
) -> Callable[..., Any]:
    """Generate a bare call of one strategy, or of the reference. Its errors pass, uncounted."""
    builder = CallBuilder(spec, config)
    return builder.function(builder.call_alone(impl) if impl else builder.call_all([], []))


def compile_workload(spec: Spec) -> Callable[..., Any]:
    """Generate a call of the hook point's `workload=` function."""
    builder = CallBuilder(spec._replace(is_async=False))
    return builder.function([f"return {builder.workload()}"])


def _compile_routed(
    spec: Spec, impls: Sequence[Impl], loop: ProgramLoop, planner: Planner | None
) -> Callable[..., Any]:
    """One strategy answers, inside the wrappers. Until there are winners, the reference does."""
    from hotplug.hooks.dispatch import routing  # Most programs tune nothing.

    outer, strategies = split_wrappers(impls)
    plan = planner(spec, strategies) if planner and strategies else routing.Plan({})
    builder, lines = CallBuilder(spec), []
    if plan.watch:
        lines.append(f"{builder.capture('watch', plan.watch)}({builder.positional})")
    if plan.winners:
        routes = routing.Routes(spec.name, plan, compile_trial(spec, None, {}))
        lines += builder.route(routes.known.get, routes.find, routes.on_workload_error)
    return builder.function(lines + builder.call_all(outer, []), loop)
