"""One tuning of a hook point: gather inputs, race each workload, store the winners."""

from __future__ import annotations

import contextlib
import inspect
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hotplug.base import log
from hotplug.base.errors import HotplugError, UsageError, did_you_mean
from hotplug.hooks.dispatch import codegen
from hotplug.hooks.dispatch.commit import Commit
from hotplug.hooks.model.order import call_order
from hotplug.hooks.model.spec import Spec
from hotplug.host.engine import Engine
from hotplug.tuning import forms
from hotplug.tuning.racing import clock
from hotplug.tuning.racing.inputs import MAX_WORKLOADS, Inputs
from hotplug.tuning.racing.race import Lane, Race
from hotplug.tuning.racing.runner import Cancelled, Failed, Hung, Runner
from hotplug.tuning.racing.trials import Trials
from hotplug.tuning.recorder import TOLERANCE, check_tolerance
from hotplug.tuning.results import Dropped, Tuning
from hotplug.tuning.router import Router
from hotplug.tuning.winners import identity
from hotplug.tuning.winners.candidates import REFERENCE, Contender, candidates
from hotplug.tuning.winners.entries import StoredWinner
from hotplug.values.copying import Arguments

_MAX_HANGS = 2
"""A strategy is dropped once this many of its configs have hung, as each may cost a thread."""


class TuningOptions(NamedTuple):
    """The options of one tuning, as `Host.tune` and `hotplug tune` take them."""

    tolerance: float = TOLERANCE
    timeout: float | None = None
    """The limit for one call of a strategy. By default it follows from the reference's time."""
    max_workloads: int = MAX_WORKLOADS

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> TuningOptions:
        for name in given.keys() - cls._fields:
            advice = did_you_mean(name, cls._fields) or f"; it takes {', '.join(cls._fields)}"
            raise UsageError(f"tune has no option {name!r}{advice}")
        tolerance, timeout, most = options = cls(**given)
        check_tolerance(tolerance)
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"the timeout must be more than 0 seconds, not {timeout!r}")
        if not isinstance(most, int) or most < 1:
            raise UsageError(f"max_workloads must be a whole number, 1 or more, not {most!r}")
        return options


def tune(
    engine: Engine,
    hookpoint: Callable[..., Any] | str,
    inputs: Iterable[tuple[Any, ...]],
    **options: Any,
) -> Tuning:
    """Tune a hook point on argument tuples that the caller gives."""
    spec = None if isinstance(hookpoint, str) else engine.registry.spec_of(hookpoint)
    if spec is None and not isinstance(hookpoint, str):
        name = getattr(hookpoint, "__qualname__", None) or repr(hookpoint)
        raise UsageError(f"{name} is not a hook point of this host; pass what its @hookpoint made")
    tuner = Tuner(engine, spec.name if spec else str(hookpoint), TuningOptions.checked(options))
    with tuner.alone():
        tuner.give(inputs)
        tuner.race()
    if not tuner.result.winners:
        raise HotplugError("\n  ".join([f"{tuner.spec.name} was not tuned:", *tuner.result.notes]))
    for note in tuner.result.notes:
        log.warning(f"{tuner.spec.name}: {note}")
    return tuner.result


class Tuner:
    """Carries out one tuning of one hook point.

    Only one thread at a time may use it. Users' code runs on the runner's thread.
    """

    def __init__(self, engine: Engine, hook: str, options: TuningOptions) -> None:
        self._registry, self._router = engine.registry, engine.service(Router)
        self._options = options
        self.spec = self._find(hook)
        self.inputs = Inputs(self.spec, options.max_workloads)
        self.result = Tuning(hook, options.tolerance)
        self.unsaved: list[StoredWinner] = []
        """The winners, if the cache could not take them."""
        self._hung: list[Contender] = []
        # If there is nothing to race, refuse now, before any input is gathered.
        self._competitors(self._registry.current)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        busy = self._router.busy
        if not busy.acquire(timeout=1):
            raise HotplugError("this program is already being tuned; wait until that has ended")
        try:
            yield
        finally:
            busy.release()

    def give(self, inputs: Iterable[tuple[Any, ...]]) -> None:
        if not isinstance(inputs, Iterable):
            raise UsageError(f"the inputs are a list of argument tuples, not {inputs!r}")
        signature = _signature(self.spec)
        for given in inputs:
            if not isinstance(given, tuple):
                raise UsageError(
                    f"each input is a tuple of arguments for {self.spec.signature}, not a "
                    f"{type(given).__name__}; write a single argument as (value,)"
                )
            try:
                bound = signature.bind(*given)
            except TypeError as error:
                raise UsageError(f"an input does not fit {self.spec.signature}: {error}") from None
            bound.apply_defaults()
            self.inputs.add(*bound.arguments.values())
        if not self.inputs.calls:
            raise UsageError(f"there are no inputs; give argument tuples for {self.spec.signature}")

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Copy the arguments of the program's own calls."""
        name, watches = self.spec.name, self._router.watches
        watches[name] = self.inputs.watch
        try:
            self._registry.regenerate(name)
            yield
        finally:
            del watches[name]
            if not self._router.stopped.is_set():
                self._registry.regenerate(name)
                self.inputs.close()

    def race(
        self,
        workloads: Sequence[Hashable] | None = None,
        progress: Callable[[Hashable], None] = lambda workload: None,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Race these workloads, or all. If it is cut short, finished ones keep their winners."""
        # While we hold the commit, no plugin in the race is cleaned up, even if it reloads.
        commit = self._registry.current
        if commit.specs[self.spec.name] is not self.spec:
            self._follow_redeclaration()
        competitors, found = self._competitors(commit), []
        incumbents = self._router.store.winners(self.spec, competitors)
        runner = Runner(lambda: is_cancelled() or self._router.stopped.is_set())
        self.result.notes += self.inputs.problems
        try:
            with clock.steady():
                for workload in list(self.inputs.samples) if workloads is None else workloads:
                    samples = self.inputs.samples.pop(workload)
                    incumbent = incumbents.get(workload, REFERENCE)
                    found += self._race(workload, samples, competitors, incumbent, runner)
                    progress(workload)
        except Cancelled:
            self.result.notes.append("the tuning was stopped before it had raced every workload")
        finally:
            runner.close()
            self._store(found)
            del commit

    def _race(
        self,
        workload: Hashable,
        samples: list[Arguments],
        competitors: list[Contender],
        incumbent: Contender,
        runner: Runner,
    ) -> list[StoredWinner]:
        def drop(candidate: Contender, failure: Failed) -> None:
            if isinstance(failure, Hung):
                self._hung.append(candidate)
            self.result.dropped.append(Dropped(workload, *candidate[:2], str(failure)))

        def is_barred(candidate: Contender) -> bool:
            hangs = Counter(each.strategy for each in self._hung)[candidate.strategy]
            if barred := hangs >= _MAX_HANGS or any(each is candidate for each in self._hung):
                drop(candidate, Failed("not tried, because it hung earlier in this tuning"))
            return barred

        spec, options = self.spec, self._options
        lanes = [Lane(c, codegen.compile_trial(spec, c.impl, c.values)) for c in competitors]
        trials = Trials(spec, samples, runner, options.timeout)
        race = Race(trials, options.tolerance, drop, is_barred)
        try:
            winner = race.run(lanes, incumbent)
        except Failed as failure:
            skipped = f"workload {forms.show(workload)} was left out: the reference {failure}"
            self.result.notes.append(skipped)
            return []
        for lane in race.lanes:
            record = self.result.recorder.record(workload, *lane.candidate[:2], lane.measurement)
            if lane is winner:
                self.result.recorder.choose(record)
        return [self._entry(workload, winner, race.lanes[0])]

    def _entry(self, workload: Hashable, winner: Lane, reference: Lane) -> StoredWinner:
        strategy, config, impl, _ = winner.candidate
        return StoredWinner(
            hook=self.spec.name,
            workload=workload,
            strategy=strategy,
            config=config,
            seconds=winner.seconds,
            reference_seconds=reference.seconds,
            sources=identity.sources(impl.provider) if impl else {},
            reference=identity.reference(self.spec),
            machine=identity.machine(),
            tuned_at=time.time(),
        )

    def _store(self, found: list[StoredWinner]) -> None:
        if found and (problem := self._router.store.save(found)):
            self.unsaved = found
            self.result.notes.append(problem)
        live = [REFERENCE, *self._strategies(self._registry.current)]
        for name in sorted({e.strategy for e in found if not any(c.won(e) for c in live)}):
            self.result.notes.append(
                f"{name} changed during the race, so it is not used; tune again"
            )

    def _follow_redeclaration(self) -> None:
        latest = self._find(self.spec.name)
        if (latest.params, latest.digest) != (self.spec.params, self.spec.digest):
            raise HotplugError(f"{latest.name} changed while its inputs were taken; tune again")
        self.spec = latest

    def _strategies(self, commit: Commit) -> list[Contender]:
        impls = call_order(commit.providers, self.spec.name)
        return candidates([impl for impl in impls if not impl.wraps])

    def _competitors(self, commit: Commit) -> list[Contender]:
        if found := self._strategies(commit):
            return [REFERENCE, *found]
        raise HotplugError(
            f"no plugin implements {self.spec.name}, so the reference has nothing to race; "
            "add one, or see `hotplug status` for one that did not load"
        )

    def _find(self, hook: str) -> Spec:
        specs = {name: s for name, s in self._registry.current.specs.items() if s.body}
        if hook not in specs:
            names = sorted(name for name, spec in specs.items() if spec.workload)
            listed = f"; these can be tuned: {', '.join(names)}" if names else ""
            raise UsageError(
                f"there is no hook point {hook!r}{did_you_mean(hook, names) or listed}"
            )
        if (spec := specs[hook]).workload is None:
            raise UsageError(
                f"the hook point {hook!r} ({log.short_path(spec.file)}:{spec.line}) cannot be "
                "tuned; if it has no side effects, declare it with firstresult=True and workload="
            )
        return spec


def _signature(spec: Spec) -> inspect.Signature:
    """Build the signature from the spec, since `inspect.signature` may evaluate annotations."""
    empty: Any = inspect.Parameter.empty
    return inspect.Signature(
        [
            inspect.Parameter(name, int(kind), default=spec.defaults.get(name, empty))  # type: ignore[arg-type]
            for name, kind, _ in spec.params
        ]
    )
