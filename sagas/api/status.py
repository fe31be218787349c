"""A run at one moment."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar, overload

from sagas.core import keys
from sagas.core.cached import cached_property
from sagas.core.errors import NotFound
from sagas.core.plan import COMPENSATE, is_hook
from sagas.core.state import Failure, Phase, Standing, State
from sagas.definition.blueprint import Blueprint
from sagas.definition.secrets import masked
from sagas.definition.steps import Step
from sagas.runtime.engine import Engine
from sagas.runtime.links import Link
from sagas.store.reads import Snapshot

R = TypeVar("R")


@dataclass(frozen=True)
class OperationStatus:
    """`state` is waiting, running, unknown, done, failed or, for a step, also compensated."""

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
        return {step.name: self._operation(step.name) for step in self._run.plan.steps}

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
        name = step if isinstance(step, str) else self.definition.name_of(step)
        if name not in self._stored_results:
            why = (
                f"is {self.steps[name].state}" if self.has_step(name) else "is not one of its steps"
            )
            raise NotFound(f"run {self.id} has no result for {name}, which {why}")
        stored, saga = self._stored_results[name], self._engine.sagas.get(self.saga)
        if saga is None or name not in saga.steps:
            return masked(stored)  # without its type, as plain JSON
        return saga.steps[name].codec.decode(stored, self._engine.settings.storage.keyring)

    def payloads(self) -> dict[str, Any]:
        """The input and results as plain JSON, with secrets masked."""
        results = {name: masked(stored) for name, stored in self._stored_results.items()}
        return {"input": masked(self._snapshot.input), "results": results}

    def has_step(self, name: str) -> bool:
        return name in self._run.plan.positions

    @property
    def definition(self) -> Blueprint:
        if self.saga not in self._engine.sagas:
            raise NotFound(f"the saga {self.saga} is not defined in this process; import it first")
        return self._engine.sagas[self.saga]

    @cached_property
    def _stored_results(self) -> dict[str, str]:
        begun = filter(None, map(self._run.operations.get, self._run.plan.positions))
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
            state = "running"
        elif operation.phase is Phase.FAILED:
            state = "failed"
        else:
            state = "unknown" if operation.in_doubt else "waiting"
        key = keys.idempotency_key(self.id, name, operation.key)
        return OperationStatus(
            name, state, len(operation.attempts), operation.reason, key, compensation
        )
