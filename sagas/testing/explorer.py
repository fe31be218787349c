"""Runs a saga's real handlers under every combination of a few faults."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from math import inf
from typing import Any

from sqlalchemy import Engine as Database

from sagas.api.run import Run
from sagas.api.saga import Input, Startable
from sagas.core import keys
from sagas.core.errors import InvalidInput, Refused
from sagas.core.plan import RECONCILE
from sagas.core.state import RESTING, Cause, State
from sagas.core.stopping import deadline_of
from sagas.definition.blueprint import Blueprint
from sagas.definition.orchestration import Orchestration
from sagas.testing.faults import Fault, Injection, parsed, written
from sagas.testing.sandbox import Sandbox
from sagas.testing.workers import Point

Schedule = tuple[Injection, ...]
MAX_SCHEDULES = 200_000


class ExplorationFailed(AssertionError):
    """`explore` found a failure. `schedule` is a shortest one that fails; pass it as `only=`."""

    def __init__(self, schedule: Schedule, problem: str, timeline: str) -> None:
        self.schedule, self.timeline = written(schedule), timeline
        faults = f"{len(schedule)} fault{'' if len(schedule) == 1 else 's'}"
        super().__init__(
            f"with {faults}, {problem}\n\n{timeline}\n\n"
            f"Replay: explore(..., only={self.schedule!r})"
        )


@dataclass
class Exploration:
    """What `explore` found. Print it for a summary."""

    schedules: int = 0
    """How many schedules were tried. A schedule is one combination of faults."""
    states: dict[State, int] = field(default_factory=dict)
    """How many schedules ended in each state."""
    parked: dict[str, str] = field(default_factory=dict)
    """For each place where a run parked, a shortest schedule that parks it there."""
    unreached: list[str] = field(default_factory=list)
    """The handlers that no schedule called."""
    left_standing: list[str] = field(default_factory=list)
    """The steps that a later failure would leave done, because they have no compensation."""

    def __str__(self) -> str:
        states = ", ".join(f"{number:,} {state}" for state, number in self.states.items())
        lines = [f"{self.schedules:,} schedules: {states}"]
        lines += [f"Parks at {place}: {schedule}" for place, schedule in self.parked.items()]
        if self.left_standing:
            lines.append(f"Left standing by a failure: {', '.join(self.left_standing)}")
        return "\n".join([*lines, f"Never reached: {', '.join(self.unreached) or 'nothing'}"])


def explore(
    saga: Startable,
    input: Input,
    *,
    world: Callable[[], Any] = lambda: None,
    invariant: Callable[[Any, Any], object] = lambda world, status: None,
    faults: int = 2,
    signals: Mapping[str, object] | None = None,
    after_start: Callable[[Run], object] = lambda run: None,
    database: Database | None = None,
    only: str | None = None,
) -> Exploration:
    """Raises `ExplorationFailed` if `invariant(world, status)` ever raises or is False.

    `world` makes fresh fakes for each schedule. It returns them, or yields as a fixture does.
    """
    __tracebackhide__ = True
    if type(faults) is not int or faults < 0:
        raise InvalidInput(f"faults must be a whole number, not {faults!r}")
    found, reached = Exploration(), set[str]()
    level: list[Schedule] = [() if only is None else parsed(only)]
    with Sandbox(database) as sandbox:
        while level:
            following: list[Schedule] = []
            for schedule in level:
                sandbox.reset()
                sandbox.workers.injections += schedule
                with _fresh(world) as fakes:
                    run = saga.start(input)
                    after_start(run)
                    _play(sandbox, run, dict(signals or {}))
                    _judge(sandbox, run, schedule, lambda status: invariant(fakes, status), found)
                reached |= sandbox.workers.reached
                if only is None and len(schedule) < faults:
                    following += _extensions(schedule, sandbox.workers.points)
                if found.schedules + len(following) > MAX_SCHEDULES:
                    raise InvalidInput(
                        f"that is more than the limit of {MAX_SCHEDULES:,} schedules; use fewer "
                        "faults or shorter lists"
                    )
            level = following
    found.unreached = [name for task, name in _handlers(saga) if task not in reached]
    found.left_standing = [
        prefix + name for prefix, each in _family(saga) for name in each.plan().left_standing()
    ]
    print(found)
    return found


def _fresh(world: Callable[[], Any]) -> AbstractContextManager[Any]:
    made = world()
    if inspect.isgenerator(made):
        return contextmanager(_always_resumed)(made)
    return made if isinstance(made, AbstractContextManager) else nullcontext(made)


def _always_resumed(generator: Iterator[Any]) -> Iterator[Any]:
    """As for a pytest fixture, what follows the `yield` runs after a failure too."""
    fakes = next(generator)
    try:
        yield fakes
    finally:
        next(generator, None)


def _play(sandbox: Sandbox, run: Run, signals: dict[str, object]) -> None:
    runs, workers = sandbox.engine.runs, sandbox.workers

    def awaited() -> list[str]:
        return [name for name in signals if name in runs[run.id].progress.live]

    while True:
        workers.work(enough=lambda: bool(awaited()))
        if not awaited():
            return
        for name in awaited():
            state, value = runs[run.id], signals.pop(name)
            step = state.plan.action(name)
            expires = bool(step and step.signal_timeout) or deadline_of(state) < inf
            offered = (Fault.TIMEOUT,) * expires + (Fault.DUPLICATE, Fault.CANCEL)
            faults = workers.visit(state, name, offered)
            for _ in range(0 if Fault.TIMEOUT in faults else 1 + (Fault.DUPLICATE in faults)):
                with suppress(Refused):
                    run.send(name, value)


def _judge(
    sandbox: Sandbox,
    run: Run,
    schedule: Schedule,
    invariant: Callable[[Any], object],
    found: Exploration,
) -> None:
    __tracebackhide__ = True
    status = run.status()

    def failure(problem: str) -> ExplorationFailed:
        return ExplorationFailed(schedule, problem, sandbox.timeline())

    found.schedules += 1
    found.states[status.state] = found.states.get(status.state, 0) + 1
    if status.state not in RESTING:
        raise failure(f"the run is still {status.state}; if it waits for a signal, give signals=")
    try:
        holds = invariant(status)
    except Exception as error:
        said = str(error).partition("\n")[0] or type(error).__name__
        raise failure(
            f"the run is {status.state} and the invariant does not hold: {said}"
        ) from error
    if holds is False:
        raise failure(f"the run is {status.state} and the invariant does not hold")
    # An invariant allows for parking, which would otherwise hide a handler that simply fails.
    for parked in status.parked:
        for name, raised in sandbox.workers.errors:
            raise failure(f"the run is parked after {name} raised {raised!r}") from raised
        if parked.cause in (Cause.UNBOUND, Cause.UNSTORABLE):
            raise failure(f"the run is parked at {parked.operation}: {parked.reason}")
        found.parked.setdefault(f"{parked.operation} ({parked.cause})", written(schedule))


def _extensions(schedule: Schedule, points: list[Point]) -> Iterator[Schedule]:
    """Each way to add one fault after the last, so that no combination is tried twice."""
    first = 0
    if schedule:
        last = schedule[-1]
        places: list[object] = [(each.operation, each.attempt) for each in points]
        if last[:2] not in places:
            raise InvalidInput(
                f"the same faults did not reach {last} this time; does world() reset every fake?"
            )
        first = places.index(last[:2]) + 1
        if last.fault is not Fault.CANCEL and Fault.CANCEL in points[first - 1].faults:
            yield (*schedule, last._replace(fault=Fault.CANCEL))
    for point in points[first:]:
        for fault in point.faults:
            yield (*schedule, Injection(point.operation, point.attempt, fault))


def _family(saga: Startable) -> Iterator[tuple[str, Blueprint]]:
    for each in saga.family() if isinstance(saga, Orchestration) else [saga]:
        yield "" if each is saga else f"{each.name}/", each


def _handlers(saga: Startable) -> Iterator[tuple[str, str]]:
    """Each of the user's handlers, by task name and as it is shown."""
    for prefix, each in _family(saga):
        for name, placed in each.named().items():
            if placed.operation.is_users:
                yield keys.task_name(each.name, name), prefix + name
            if placed.operation.reconciler:
                yield keys.task_name(each.name, name, True), prefix + name + RECONCILE
