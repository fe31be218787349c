"""What is known about a run: its progress, and its operations."""

from dataclasses import dataclass
from enum import StrEnum, auto
from math import inf

from msgspec import field

from sagas.core.plan import PREPARE, Plan, Subscription, action_of, handler_of, is_hook
from sagas.core.state import Attempt, Cause, Emitted, Failure, Hold, Operation, Phase, Record, State

# A flow's operations without a handler: an application's event, and the records of a long flow.
FROM_APP = "event."
LATER_EVENT = "flow.event[{}]"
LATER_STEP = "flow.step[{}]"
PARENT_FAILURE = "parent.failure"  # in a child, holds the data of its parent's failure
DEFAULT_PRIORITY = 3  # 1 goes first


def is_item_name(operation: str) -> bool:
    """Whether a run may have very many operations that are named like this one."""
    return "[" in operation or (operation.startswith(FROM_APP) and ":" in operation)


class Locking(StrEnum):
    WAITING = auto()
    HOLDING = auto()
    RELEASED = auto()


@dataclass(frozen=True)
class Parent:
    run_id: str
    operation: str


class Progress(Record):
    """The part of a run that is not an operation. In a saga it does not grow with the plan."""

    cursor: int = 0  # the step being done or, when unwinding, undone
    failure: Failure | None = None  # set for good when unwinding begins
    live: tuple[str, ...] = ()  # operations that are open, held or have an attempt not stopped
    arrivals: int = 0  # times the run came to rest, which keeps hook operations apart

    locks: tuple[str, ...] = ()
    locking: Locking = Locking.RELEASED
    tenure: int = 0  # times it asked for its locks
    parent: Parent | None = None
    told_parent: int = 0
    headers: str = ""  # encoded; what the project put on the start, for each attempt
    trace: str = ""  # the W3C traceparent of a run from 0.1.0, which has no headers
    pruned: bool = False  # only its key and its state are left

    events: tuple[Emitted, ...] = ()
    trail: tuple[str, ...] = ()  # the deliveries that a failure undoes, in the order they began
    later_events: int = 0  # beyond those above, each in a record of its own
    later_steps: int = 0
    delivered: tuple[tuple[str, int], ...] = ()  # how many events of each name have been
    joined: tuple[Subscription, ...] = ()  # subscribers that came after the start
    moved_at: float = 0
    ended: bool = False  # the flow's last event is out
    finished_by: str | None = None  # the operation that ended it early, or "" from outside
    cancelling: Failure | None = None  # it unwinds, unless its pivot turns out done
    priority: int = DEFAULT_PRIORITY
    tenant: int = 0  # a hash of its `fair_by` field
    is_repeat: bool = False  # it or its parent follows a failed run with the same key

    def for_child(self, parent: Parent) -> "Progress":
        return Progress(
            parent=parent, priority=self.priority, tenant=self.tenant, is_repeat=self.is_repeat
        )


class RunState(Record):
    id: str
    plan: Plan
    created_at: float = 0
    state: State = State.STARTED
    progress: Progress = field(default_factory=Progress)
    operations: dict[str, Operation] = field(default_factory=dict)
    due_at: float = inf  # when time alone next changes something

    @property
    def unwinding(self) -> bool:
        return self.progress.failure is not None

    @property
    def finishing(self) -> bool:
        """Whether it ends early, or has. A parent can still undo it."""
        return self.progress.finished_by is not None and not self.unwinding

    @property
    def is_stopping(self) -> bool:
        """Whether no further step will begin."""
        return self.progress.failure is not None or self.progress.finished_by is not None

    @property
    def past_pivot(self) -> bool:
        if self.unwinding:
            return False
        return self.progress.ended or any(each.phase is Phase.DONE for each in self.pivots)

    @property
    def pivots(self) -> list[Operation]:
        return [self.operations[name] for name in self.plan.pivots if name in self.operations]

    @property
    def lacks_locks(self) -> bool:
        return bool(self.progress.locks) and self.progress.locking is not Locking.HOLDING

    @property
    def action_count(self) -> int:
        """How many things a failure undoes, last first. The cursor counts these."""
        if self.plan.flow:
            return len(self.progress.trail) + self.progress.later_steps
        return len(self.plan.names)

    def action_at(self, position: int) -> str:
        listed = self.progress.trail if self.plan.flow else self.plan.names
        if position < len(listed):
            return listed[position]
        return self._record(LATER_STEP, position).name

    @property
    def event_count(self) -> int:
        return len(self.progress.events) + self.progress.later_events

    def event(self, index: int) -> Emitted:
        listed = self.progress.events
        return listed[index] if index < len(listed) else self._record(LATER_EVENT, index)

    def _record(self, name: str, index: int) -> Emitted:
        record = self.operations[name.format(index)].record
        assert record
        return record

    def needs(self, item: Operation) -> bool:
        """Whether an item must be loaded with the run."""
        ends_flow = self.plan.flow is not None and item.emits == self.plan.flow.completes
        return ends_flow or item.name in self.progress.live

    def position(self, operation: str) -> int | None:
        if not self.plan.flow:
            return self.plan.positions.get(handler_of(operation).removesuffix(PREPARE))
        if operation in self.progress.trail:
            return self.progress.trail.index(operation)
        later = self.operations.get(operation) if self.progress.later_steps else None
        return later.place if later else None

    def tried(self, action: str) -> list[Operation]:
        """The alternatives for a step or an item that have been opened, given any of them."""
        found = []
        for name in self.plan.alternatives(action):
            if operation := self.operations.get(name):
                found.append(operation)
            if not (operation and operation.fell_back):
                break
        return found

    def standing_for(self, action: str) -> Operation | None:
        """The operation whose outcome is that of the step or item: its own, or a fallback's."""
        operation = self.operations.get(action)
        if not (operation and operation.fell_back) or action != self.plan.alternatives(action)[0]:
            return operation
        tried = self.tried(action)
        done = (each for each in tried if each.phase is Phase.DONE)
        return min(done, key=lambda each: each.tolerated, default=tried[-1])

    def is_being_voided(self, action: Operation) -> bool:
        return bool(action.void) and self.operations[action.void].phase is Phase.OPEN

    def request_of(self, void: Operation) -> Attempt | None:
        """What it withdraws, unless that was in a round long past. None for any but a void."""
        sent = self.operations[action_of(void.name)].attempts if void.withdraws else ()
        return next((each for each in reversed(sent) if each.number <= void.withdraws), None)

    def failure_data(self, failure: Failure | None) -> str | None:
        """Encoded."""
        name = failure and (failure.step or PARENT_FAILURE)
        operation = name and (self.operations.get(name) or self.operations.get(name + PREPARE))
        return operation.refusal.data if operation and operation.refusal else None

    def parking_failure(self) -> Failure | None:
        for name, hold in self.holds.items():
            refusal = self.operations[name].refusal if hold.cause is Cause.FAILED else None
            return Failure(name, hold.reason, refusal.code if refusal else "")
        return None

    def live(self) -> list[Operation]:
        return [self.operations[name] for name in self.progress.live]

    def whereabouts(self) -> tuple[list[str], str]:
        """The handlers that the run is parked at, is at, or failed at, and the latest setback."""
        failure = self.progress.failure
        if holds := self.holds:
            return sorted(set(map(handler_of, holds))), next(iter(holds.values())).reason
        if failure and self.state is State.FAILED:
            return [handler_of(failure.step)] if failure.step else [], failure.reason
        handlers, reason = set(), ""
        for each in self.live():
            if each.phase is Phase.OPEN and not is_hook(each.name):
                handlers.add(handler_of(each.name))
                reason = reason or each.reason
        return sorted(handlers), reason

    @property
    def holds(self) -> dict[str, Hold]:
        return {name: hold for name in self.progress.live if (hold := self.operations[name].hold)}
