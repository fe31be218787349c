"""A run at one moment."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar, overload

from sagas.core import keys
from sagas.core.cached import cached_property
from sagas.core.errors import NotFound
from sagas.core.plan import COMPENSATE, is_hook, step_of
from sagas.core.state import Failure, Phase, Standing, State
from sagas.definition.arguments import event_of
from sagas.definition.context import Event
from sagas.definition.secrets import masked
from sagas.definition.steps import Step
from sagas.runtime.engine import Engine
from sagas.runtime.links import Link
from sagas.store.reads import Snapshot

R = TypeVar("R")


@dataclass(frozen=True)
class OperationStatus:
    """`state` is waiting, running, accepted, unknown, done, failed or compensated."""

    name: str
    state: str
    attempts: int = 0
    reason: str = ""
    idempotency_key: str | None = None
    compensation: "OperationStatus | None" = None


@dataclass(frozen=True)
class Parked:
    """What keeps a run in `manual_intervention`."""

    operation: str
    cause: str
    reason: str


@dataclass(frozen=True)
class HistoryEntry:
    at: datetime
    event: str
    state: State
    operation: str | None
    attempt: int | None
    detail: str


class Status:
    def __init__(self, engine: Engine, snapshot: Snapshot, link: Callable[[], Link]) -> None:
        self._engine, self._snapshot, self._link = engine, snapshot, link
        self._run = run = snapshot.run
        self.id, self.saga, self.key, self.state = run.id, run.plan.saga, snapshot.key, run.state
        self.created_at = datetime.fromtimestamp(run.created_at, UTC)
        self.updated_at = datetime.fromtimestamp(snapshot.updated_at, UTC)
        self.parked = [Parked(name, hold.cause, hold.reason) for name, hold in run.holds.items()]

    def __repr__(self) -> str:
        return f"<Status of {self.saga} {self.id}: {self.state}>"

    @property
    def failure(self) -> Failure | None:
        """Why the run unwinds or, failing that, why it is parked."""
        parked = (Failure(each.operation, each.reason) for each in self.parked)
        return self._run.progress.failure or next(parked, None)

    @cached_property
    def steps(self) -> dict[str, OperationStatus]:
        return {name: self._operation(name) for name in self._step_names}

    @cached_property
    def events(self) -> list[Event]:
        """Those of a flow, in order."""
        return [event_of(self._run, index) for index in range(len(self._run.progress.events))]

    @cached_property
    def hooks(self) -> dict[str, OperationStatus]:
        return {
            name: self._operation(name) for name in sorted(self._run.operations) if is_hook(name)
        }

    @cached_property
    def history(self) -> list[HistoryEntry]:
        execute, version = self._link().execute, self._snapshot.version
        return [
            HistoryEntry(datetime.fromtimestamp(at, UTC), **vars(entry))
            for at, entry in self._engine.store.reads.history(self.id, version, execute)
        ]

    def with_history(self) -> "Status":
        """Reads the history now, after which nothing here touches the database."""
        self.history  # noqa: B018
        return self

    @cached_property
    def results(self) -> dict[str, Any]:
        """The result of each step that has one, compensated or not."""
        return {name: self.result(name) for name in self._stored_results}

    @overload
    def result(self, step: Step[..., Coroutine[Any, Any, R]]) -> R: ...
    @overload
    def result(self, step: Step[..., R]) -> R: ...
    @overload
    def result(self, step: str) -> Any: ...
    def result(self, step: Step[..., Any] | str) -> Any:
        name = step if isinstance(step, str) else self._engine.definition(self._run).name_of(step)
        if name not in self._stored_results:
            why = (
                f"is {self.steps[name].state}" if name in self.steps else "is not one of its steps"
            )
            raise NotFound(f"run {self.id} has no result for {name}, which {why}")
        stored, saga = self._stored_results[name], self._engine.sagas.get(self.saga)
        if saga is None or step_of(name) not in saga.steps:
            return masked(stored)  # without its type, as plain JSON
        emits, keyring = self._run.operations[name].emits, self._engine.settings.storage.keyring
        return saga.steps[step_of(name)].restore(stored, emits, keyring)

    def payloads(self) -> dict[str, Any]:
        """The input and results as plain JSON, with secrets masked."""
        results = {name: masked(stored) for name, stored in self._stored_results.items()}
        return {"input": masked(self._snapshot.input), "results": results}

    @cached_property
    def _step_names(self) -> Sequence[str]:
        run = self._run
        if not run.plan.flow:
            return run.actions
        delivered = [each for each in run.operations.values() if each.event is not None]
        return [each.name for each in sorted(delivered, key=lambda each: (each.event, each.name))]

    @cached_property
    def _stored_results(self) -> dict[str, str]:
        begun = filter(None, map(self._run.operations.get, self._step_names))
        return {each.name: each.result for each in begun if each.result is not None}

    def _operation(self, name: str) -> OperationStatus:
        operation = self._run.operations.get(name)
        if operation is None:
            return OperationStatus(name, "waiting")
        undo = name + COMPENSATE
        compensation = self._operation(undo) if undo in self._run.operations else None
        if operation.phase is Phase.DONE:
            state = "compensated" if compensation and compensation.state == "done" else "done"
        elif operation.having(Standing.RUNNING):
            state = "accepted" if operation.having(Standing.RUNNING)[-1].accepted else "running"
        elif operation.phase is Phase.FAILED:
            state = "failed"
        else:
            state = "unknown" if operation.in_doubt else "waiting"
        key = keys.idempotency_key(self.id, name, operation.key)
        return OperationStatus(
            name, state, len(operation.attempts), operation.reason, key, compensation
        )
