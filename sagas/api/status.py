"""A run at one moment."""

import dataclasses
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar, overload

from msgspec.structs import replace

from sagas.api.operation_status import OperationStatus, OperationStatuses, moment
from sagas.core import keys
from sagas.core.cached import cached_property
from sagas.core.draft import work_of
from sagas.core.errors import ConfigurationError, NotFound
from sagas.core.events import Entry
from sagas.core.fanout import stored_result
from sagas.core.items import LazyItems
from sagas.core.moves import advice_for
from sagas.core.plan import RECONCILE, is_hook, step_of
from sagas.core.repairs import obstacle_to_waking
from sagas.core.run import Locking, RunState
from sagas.core.state import Failure, Phase, State
from sagas.core.stopping import deadline_of, obstacle_to_cancelling, obstacle_to_finishing
from sagas.definition import data as untyped
from sagas.definition.arguments import event_of
from sagas.definition.context import Event
from sagas.definition.outcomes import Done, NotAResult, Returned
from sagas.definition.public import public, strict_json
from sagas.definition.secrets import masked
from sagas.definition.steps import EachStep, Step
from sagas.runtime import stalls
from sagas.runtime.engine import Engine
from sagas.runtime.stalls import Stall
from sagas.runtime.unit_of_work import UnitOfWork
from sagas.store.database import Execute
from sagas.store.limits import Pause
from sagas.store.locks import Blocker
from sagas.store.reads import Snapshot

R = TypeVar("R")


@dataclass(frozen=True)
class Parked:
    """What keeps a run in `manual_intervention`."""

    operation: str
    cause: str
    reason: str
    attempt: int = 0  # the latest, to give to `resolve`; 0 if there has been none
    advice: str = ""  # what to write, so that the next run does not park here


@dataclass(frozen=True)
class HistoryEntry:
    at: datetime
    event: str
    state: State
    operation: str | None
    attempt: int | None
    detail: str
    by: str


@dataclass(frozen=True)
class AttemptError:
    """An unexpected exception. Its text may quote a payload, and has no secret."""

    at: datetime
    operation: str  # ends with `.reconcile` for a lookup
    attempt: int
    traceback: str


class Basis(NamedTuple):
    """What a status was made from, for the operators' view of the same moment."""

    engine: Engine
    run: RunState  # with all of its items
    input: str  # encoded
    now: float
    execute: Execute


class _ByStep(dict[str, R]):
    """A renamed step is listed once, and found under each of its names."""

    def __init__(self, values: dict[str, R], key_for: Callable[[str], str]) -> None:
        super().__init__(values)
        self._key_for = key_for

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __missing__(self, name: str) -> R:
        if name not in self:
            raise KeyError(name)
        return self[self._key_for(name)]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and super().__contains__(self._key_for(name))

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class Status:
    """A snapshot of a run. Call `run.status()` again for a newer one."""

    def __init__(self, engine: Engine, snapshot: Snapshot, unit: Callable[[], UnitOfWork]) -> None:
        self._engine, self._snapshot, self._unit = engine, snapshot, unit
        run = snapshot.run
        self.pruned = run.progress.pruned
        """Whether the run's input, results and history have been deleted."""
        self.parent = run.progress.parent and run.progress.parent.run_id
        """The id of the parent run, or None if this run is not a child."""
        self.id, self.saga, self.key, self.state = run.id, run.plan.saga, snapshot.key, run.state
        self.created_at = datetime.fromtimestamp(run.created_at, UTC)
        """When the run was started, in UTC."""
        self.updated_at = datetime.fromtimestamp(snapshot.updated_at, UTC)
        """When the run last changed, in UTC."""
        self.priority, self.deadline = run.progress.priority, moment(deadline_of(run))
        self.parked = [
            Parked(
                name,
                hold.cause,
                hold.reason,
                run.operations[name].attempt_count,
                advice_for(run, name),
            )
            for name, hold in run.holds.items()
        ]
        """Each operation that parks the run, with the cause and advice."""

    def __repr__(self) -> str:
        return f"<Status of {self.saga} {self.id}: {self.state}>"

    @property
    def failure(self) -> Failure | None:
        """Why the run unwinds or, failing that, why it is parked."""
        if failure := self._failure:
            return dataclasses.replace(failure, data=self._untyped(self._failure_data))
        return None

    @cached_property
    def input(self) -> Any:
        """The model. If that no longer fits, plain JSON with secrets masked; None once pruned."""
        saga, stored = self._engine.sagas.get(self.saga), self._snapshot.input
        if self.pruned or saga is None:
            return None if self.pruned else masked(stored)
        keyring = self._engine.settings.storage.keyring
        return _or_masked(lambda: saga.input.codec.decode(stored, keyring), stored)

    @cached_property
    def output(self) -> Any:
        """The result of the step that ended a completed run: by `Finish`, or as the last done."""
        name = self._output_name
        return None if name is None else self._restored(name, stored_result(self._run, name) or "")

    @property
    def finished_early(self) -> bool:
        """Whether `Finish` or `run.finish()` has completed it."""
        return self._snapshot.run.finishing and self.state is State.COMPLETED

    @cached_property
    def steps(self) -> dict[str, OperationStatus]:
        """The status of each step, under the name that it had when the run started."""
        steps, plan = {name: self._operations.of(name) for name in self._step_names}, self._run.plan
        return _ByStep(steps, plan.own_name) if plan.aliases else steps

    @cached_property
    def events(self) -> list[Event]:
        """The events of a flow's run, in order."""
        return [event_of(self._run, index) for index in range(self._run.event_count)]

    @cached_property
    def hooks(self) -> dict[str, OperationStatus]:
        """The status of each call of an `on` handler, by name."""
        return {
            name: self._operations.of(name)
            for name in sorted(self._run.operations)
            if is_hook(name)
        }

    @cached_property
    def history(self) -> list[HistoryEntry]:
        """Everything that has happened to the run, oldest first."""
        return [
            HistoryEntry(at, e.event, e.state, e.operation, e.attempt, e.detail, e.by)
            for at, e in self._entries
        ]

    @cached_property
    def errors(self) -> list[AttemptError]:
        """The errors of the run's attempts, oldest first."""
        return [
            AttemptError(
                at,
                f"{each.operation}{RECONCILE if each.event.startswith('found_') else ''}",
                each.attempt or 0,
                each.error,
            )
            for at, each in self._entries
            if each.error
        ]

    @cached_property
    def blocked_by(self) -> list[Blocker]:
        """The runs that keep this one from its locks."""
        if self._snapshot.run.progress.locking is not Locking.WAITING:
            return []
        return self._engine.store.locks.blockers(self.id, self._unit().execute)

    @cached_property
    def paused(self) -> dict[str, Pause]:
        """The operations that this run is at and that are paused."""
        run = self._snapshot.run
        tasks = {
            each.name: keys.task_name(self.saga, each.name) for each in run.live() if each.queued
        }
        paused = self._engine.store.limits.paused(self._unit().execute) if tasks else {}
        sharing = self._engine.sharing
        return {n: paused[e] for n, task in tasks.items() for e in sharing(task) if e in paused}

    @cached_property
    def stalled(self) -> list[Stall]:
        """The queues and handlers for which this run's work is due and does not move."""
        run = self._snapshot.run
        queued = [work_of(run, each.name, each.queued) for each in run.live() if each.queued]
        if not queued:
            return []
        execute = self._unit().execute
        work, own = self._engine.store.work, {(each.queue, each.task) for each in queued}
        lanes = (
            lane for queue in {queue for queue, _ in own} for lane in work.lanes(queue, execute)
        )
        # A lane goes on past a run that cannot be read, so that is no other run's stall.
        held = (e for e in lanes if e.remote or not e.problem or e.first.startswith(run.id))
        return stalls.find(self._engine, execute, (each for each in held if each[:2] in own))

    @property
    def awaits(self) -> list[str]:
        """The signals that the run is waiting for."""
        run = self._snapshot.run
        return [
            each.name
            for each in run.live()
            if each.phase is Phase.OPEN and (step := run.plan.action(each.name)) and step.signal
        ]

    @property
    def can_cancel(self) -> bool:
        return not (self.pruned or obstacle_to_cancelling(self._snapshot.run))

    @property
    def can_finish(self) -> bool:
        return not (self.pruned or obstacle_to_finishing(self._snapshot.run))

    @property
    def can_wake(self) -> bool:
        return not obstacle_to_waking(self._snapshot.run, self._snapshot.now)

    @cached_property
    def needs(self) -> dict[str, list[str]]:
        """For each step, the ones that it comes directly after."""
        run = self._run
        if not run.plan.flow:
            return {} if self.pruned else run.plan.edges()
        sources = {name: run.event(run.operations[name].event or 0).source for name in self.steps}
        return {name: [source] if source in self.steps else [] for name, source in sources.items()}

    def with_history(self) -> "Status":
        """Reads the history now, after which nothing here touches the database."""
        if self._needs_database:
            self._engine.store.reads.whole(self._snapshot.run, self._unit().execute)
            self.history, self.blocked_by, self.paused, self.stalled, self.steps, self.hooks  # noqa: B018
            self._failure_data  # noqa: B018
        return self

    @cached_property
    def results(self) -> dict[str, Any]:
        """The result of each step that has one, compensated or not, under today's names."""
        plan, saga = self._run.plan, self._engine.sagas.get(self.saga)
        if not (saga and plan.aliases):
            return {name: self.result(name) for name in self._stored_results}

        def current(name: str) -> str:
            return saga.current_name(self._engine.names(self._run, name)[1])

        return _ByStep({current(name): self.result(name) for name in self._stored_results}, current)

    @overload
    def result(self, step: "EachStep[..., Coroutine[Any, Any, Returned[R]]]") -> list[R]: ...
    @overload
    def result(self, step: "EachStep[..., Returned[R]]") -> list[R]: ...
    @overload
    def result(self, step: "Step[..., Coroutine[Any, Any, Returned[R]]]") -> R: ...
    @overload
    def result(self, step: "Step[..., Done[R] | NotAResult]") -> R: ...
    @overload
    def result(self, step: "Step[..., Returned[R]]") -> R: ...
    @overload
    def result(self, step: str) -> Any: ...
    def result(self, step: Step[..., Any] | str) -> Any:
        """The result of a step, given the step or its name. Raises `NotFound` if it has none."""
        name, _ = self._engine.names(self._run, step)
        if (stored := stored_result(self._run, name) if name in self._step_names else None) is None:
            why = (
                f"is {self.steps[name].state}" if name in self.steps else "is not one of its steps"
            )
            raise NotFound(f"run {self.id} has no result for {name}, which {why}")
        return self._restored(name, stored)

    def payloads(self) -> dict[str, Any]:
        """The input, the results and any other data, as plain JSON with secrets masked."""
        if self.pruned:
            return {"input": None, "results": {}}
        results = {name: masked(stored) for name, stored in self._stored_results.items()}
        found = {"input": masked(self._snapshot.input), "results": results}
        operations = self._run.operations.values()
        others = {
            "accepted": {each.name: each.data for each in operations},
            "carry": {each.name: each.carry for each in operations},
            "rejected": {e.name: e.refusal.data for e in operations if e.refusal},
        }
        for kind, by_name in others.items():
            if shown := {name: masked(stored) for name, stored in by_name.items() if stored}:
                found[kind] = shown
        return found

    def to_dict(self) -> dict[str, Any]:
        """For a status page: strict JSON, with secrets masked and excluded fields left out."""
        failure, output = self._failure, self._output_name
        results = {name: self._public(name, each) for name, each in self._stored_results.items()}
        own = ("id", "saga", "key", "state", "created_at", "updated_at", "deadline", "priority")
        found = {name: getattr(self, name) for name in (*own, "finished_early", "awaits")} | {
            "input": self._public_input(),
            "output": output and self._public(output, stored_result(self._run, output) or "null"),
            "results": results,
            "failure": failure and vars(failure) | {"data": masked(self._failure_data or "null")},
            "steps": {name: self._step_dict(step) for name, step in self.steps.items()},
        }
        return dict(strict_json(found))

    def _step_dict(self, step: OperationStatus) -> dict[str, Any]:
        shown = ("state", "attempts", "reason", "code", "until", "round", "rounds", "fallback_for")
        operation = self._run.operations.get(step.name)
        return {field: getattr(step, field) for field in shown} | {
            "progress": step.progress and step.progress._asdict(),
            "data": masked(operation.data) if operation and operation.data else None,
            "items": [{"name": each.name} | self._step_dict(each) for each in step.items],
        }

    def _public_input(self) -> Any:
        saga, stored = self._engine.sagas.get(self.saga), self._snapshot.input
        if self.pruned or saga is None:
            return self.input
        codec, keyring = saga.input.codec, self._engine.settings.storage.keyring
        return public(stored, lambda: codec.decode(stored, keyring), [codec])

    def _public(self, name: str, stored: str) -> Any:
        saga = self._engine.sagas.get(self.saga)
        codecs = (each for step in saga.steps.values() for each in step.codecs) if saga else ()
        return public(stored, lambda: self._typed(name, stored), codecs)

    def _basis(self) -> Basis:
        snapshot = self._snapshot
        return Basis(self._engine, self._run, snapshot.input, snapshot.now, self._unit().search)

    def _restored(self, name: str, stored: str) -> Any:
        return _or_masked(lambda: self._typed(name, stored), stored)

    def _typed(self, name: str, stored: str) -> Any:
        known, saga = self._engine.names(self._run, name)[1], self._engine.sagas.get(self.saga)
        if saga is None or step_of(known) not in saga.steps:
            return masked(stored)  # without its type, as plain JSON
        emits, keyring = self._run.operations[name].emits, self._engine.settings.storage.keyring
        return saga.restore(known, stored, emits, keyring)

    @property
    def _needs_database(self) -> bool:
        progress = self._snapshot.run.progress
        is_at_work = bool(progress.live) or progress.locking is Locking.WAITING
        return is_at_work or not self._has_history

    @property
    def _has_history(self) -> bool:
        return (inline := self._snapshot.inline) is not None and inline.history is not None

    @property
    def _failure(self) -> Failure | None:
        run = self._snapshot.run
        return run.progress.failure or run.parking_failure()

    @cached_property
    def _failure_data(self) -> str | None:
        run, failure = self._snapshot.run, self._failure
        data = self._engine.store.reads.with_items(run, lambda: run.failure_data(failure))
        self._check_not_pruned_since(bool(failure) and isinstance(run.operations, LazyItems))
        return data

    @cached_property
    def _output_name(self) -> str | None:
        run = self._run
        if self.state is not State.COMPLETED or self.pruned:
            return None
        if flow := run.plan.flow:
            ends = (name for name in self.steps if run.operations[name].emits == flow.completes)
            return min(ends, default=None)
        name = run.progress.finished_by
        if name is None:
            return next(reversed(self._stored_results), None)
        return name if name and stored_result(run, name) is not None else None

    @cached_property
    def _entries(self) -> list[tuple[datetime, Entry]]:
        found = self._engine.store.reads.history(self._snapshot, lambda: self._unit().execute)
        self._check_not_pruned_since(not self._has_history)
        return [(datetime.fromtimestamp(at, UTC), entry) for at, entry in found]

    @cached_property
    def _step_names(self) -> Sequence[str]:
        run = self._run
        if not run.plan.flow:
            return () if self.pruned else list(run.plan.positions)
        delivered = [each for each in run.operations.values() if each.event is not None]
        return [each.name for each in sorted(delivered, key=lambda each: (each.event, each.name))]

    @cached_property
    def _run(self) -> RunState:
        run = self._snapshot.run
        operations = self._engine.store.reads.whole(run)
        self._check_not_pruned_since(isinstance(run.operations, LazyItems))
        return replace(run, operations=operations)

    def _check_not_pruned_since(self, has_read_more: bool) -> None:
        """What is read after the snapshot would be empty, and pass for the truth."""
        if has_read_more and not self.pruned:
            if self._engine.store.reads.is_pruned(self.id, self._unit().execute):
                raise NotFound(f"run {self.id} was erased or pruned after this status was read")

    @cached_property
    def _stored_results(self) -> dict[str, str]:
        stored = (
            (name, stored_result(self._run, name))
            for name in self._step_names
            if name == self._run.plan.alternatives(name)[0]
        )
        return {name: result for name, result in stored if result is not None}

    @cached_property
    def _operations(self) -> OperationStatuses:
        def live_progress() -> dict[str, tuple[float, float]]:
            return self._engine.store.leases.progress(self._unit().execute)

        return OperationStatuses(self._run, self._snapshot.now, self._untyped, live_progress)

    def _untyped(self, stored: str | None) -> Any:
        """Masked in a process that lacks the key."""
        try:
            return untyped.decode(stored, self._engine.settings.storage.keyring)
        except ConfigurationError:
            return masked(stored or "null")


def _or_masked(restore: Callable[[], Any], stored: str) -> Any:
    try:
        return restore()
    except ConfigurationError:
        raise
    except Exception:  # its type has changed since, and may raise anything as it is built
        return masked(stored)
