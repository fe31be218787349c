"""A step, an item, a compensation or a handler, as a status shows it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf
from typing import Any, NamedTuple

from sagas.core import keys
from sagas.core.cached import cached_property
from sagas.core.moves import UNWANTED
from sagas.core.plan import COMPENSATE, PREPARE
from sagas.core.run import RunState
from sagas.core.signals import expires_at
from sagas.core.state import Operation, Phase, Standing

LAST_DAY = datetime(9999, 12, 31, tzinfo=UTC).timestamp()


class StepProgress(NamedTuple):
    done: float
    total: float


@dataclass(frozen=True)
class OperationStatus:
    """`state` is waiting, running, accepted, unknown, done, skipped, failed or compensated."""

    name: str
    state: str
    attempts: int = 0
    reason: str = ""
    idempotency_key: str | None = None
    compensation: "OperationStatus | None" = None
    items: tuple["OperationStatus", ...] = ()  # those of a step with `each` that have begun
    child: str | None = None  # the id of a child saga's run
    until: datetime | None = None  # when its delay, backoff, round's wait or timeout ends
    code: str = ""  # of its failure
    round: int = 1
    rounds: int = 0  # that it may have; 0 without `rounds=`
    progress: StepProgress | None = None
    void: "OperationStatus | None" = None
    fallback_for: str | None = None  # the alternative before it

    @property
    def data(self) -> Any:
        """Of its `Accepted`. It is no field, so it stays out of a `repr` and of JSON."""
        return vars(self).get("_data")


class OperationStatuses:
    """The run comes with all of its items."""

    def __init__(
        self,
        run: RunState,
        now: float,
        restore: Callable[[str | None], Any],
        live_progress: Callable[[], Mapping[str, tuple[float, float]]],
    ) -> None:
        self._run, self._now = run, now
        self._restore, self._read_progress = restore, live_progress

    def of(self, name: str) -> OperationStatus:
        run, step = self._run, self._run.plan.action(name)
        names = run.plan.alternatives(name)
        before = None if name == names[0] else names[names.index(name) - 1]
        group = (
            run.operations.get(names[0])
            if step and step.concurrency and name == step.name
            else None
        )
        item_names = (f"{name}[{index}]" for index in range(group.begun if group else 0))
        items = tuple(self.of(each) for each in item_names if each in run.operations)
        if (operation := run.operations.get(name)) is None:
            return self._not_begun(name, before, items)
        undo = name + COMPENSATE
        compensation = self.of(undo) if undo in run.operations else None
        state = self._state_of(operation, compensation, items)
        status = OperationStatus(
            name,
            state,
            operation.attempt_count,
            "" if run.finishing and operation.reason == UNWANTED else operation.reason,
            keys.idempotency_key(run.id, name, operation.key),
            compensation,
            items,
            operation.child.run_id if operation.child else None,
            self._until(operation, state),
            operation.failure.code if state == "failed" else "",
            operation.round,
            run.plan.policy(name).rounds if step else 0,
            self._progress_of(operation, items),
            self.of(operation.void) if operation.void else None,
            before,
        )
        if operation.data:
            vars(status)["_data"] = self._restore(operation.data)
        return status

    def _not_begun(
        self, name: str, before: str | None, items: tuple[OperationStatus, ...]
    ) -> OperationStatus:
        run = self._run
        preparing = run.operations.get(name + PREPARE)
        if preparing and preparing.phase is Phase.FAILED and preparing.reason != UNWANTED:
            return OperationStatus(
                name, "failed", reason=preparing.reason, code=preparing.failure.code
            )
        tried = run.tried(name) if before else []
        is_settled = bool(tried) and tried[-1].phase is not Phase.OPEN
        state = "skipped" if run.is_stopping or is_settled else "waiting"
        if items:  # of a fallback, which has no operation for the whole list
            state = _state_of_all(items)
        reason = preparing.reason if preparing and state == "waiting" else ""
        return OperationStatus(name, state, reason=reason, items=items, fallback_for=before)

    def _state_of(
        self,
        operation: Operation,
        compensation: OperationStatus | None,
        items: tuple[OperationStatus, ...],
    ) -> str:
        states = {each.state for each in items}
        if "compensated" in states and "done" not in states:
            return "compensated"
        if operation.phase is Phase.DONE:
            return "compensated" if compensation and compensation.state == "done" else "done"
        if running := operation.having(Standing.RUNNING):
            return "accepted" if running[-1].accepted else "running"
        if operation.phase is Phase.FAILED:
            if items and self._run.finishing:  # cut short, and what its items did stands
                standing = (self._run.standing_for(each.name) for each in items)
                return _state_of_all(self.of(each.name) for each in standing if each)
            return "skipped" if operation.reason == UNWANTED and states <= {"skipped"} else "failed"
        if operation.phase is Phase.SKIPPED:
            return "skipped"
        if operation.in_doubt:
            return "unknown"
        return "running" if states - {"waiting"} or operation.child else "waiting"

    def _until(self, operation: Operation, state: str) -> datetime | None:
        step, until = self._run.plan.action(operation.name), inf
        if state == "waiting" and step and step.signal:
            until = expires_at(self._run, step, operation)
        elif state == "waiting" and operation.attempt_at > self._now:
            until = operation.attempt_at
        elif state == "accepted" and operation.attempts:  # a list has none of its own
            until = operation.having(Standing.RUNNING)[-1].deadline
        return moment(until)

    def _progress_of(
        self, operation: Operation, items: tuple[OperationStatus, ...]
    ) -> StepProgress | None:
        if operation.shape and operation.shape.items:
            standing = (self._run.standing_for(each.name) for each in items)
            done = sum(each is not None and each.phase is Phase.DONE for each in standing)
            return StepProgress(done, operation.shape.items)
        running = [each for each in operation.having(Standing.RUNNING) if not each.reported]
        pair = (running and self._live_progress.get(running[-1].token)) or operation.progress
        return StepProgress(*(int(n) if n == int(n) else n for n in pair)) if pair else None

    @cached_property
    def _live_progress(self) -> Mapping[str, tuple[float, float]]:
        return self._read_progress()


def _state_of_all(items: Iterable[OperationStatus]) -> str:
    states = {each.state for each in items}
    order = ("unknown", "accepted", "running", "waiting", "done", "compensated", "failed")
    return next((each for each in order if each in states), "skipped")


def moment(time: float) -> datetime | None:
    return None if time == inf else datetime.fromtimestamp(min(time, LAST_DAY), UTC)
