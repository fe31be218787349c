"""What is known about a run. Times are seconds since the epoch on the database's clock."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from math import inf
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from sagas.core.plan import PREPARE, Plan, Subscription, handler_of, is_hook

# A flow's operations without a handler: an application's event, and the records of a long flow.
FROM_APP = "event."
LATER_EVENT = "flow.event[{}]"
LATER_STEP = "flow.step[{}]"
DEFAULT_PRIORITY = 3  # 1 goes first


def is_item_name(operation: str) -> bool:
    """Whether a run may have very many operations that are named like this one."""
    return "[" in operation or (operation.startswith(FROM_APP) and ":" in operation)


class Record(Struct, omit_defaults=True, gc=False):
    """For what every step makes, copies or stores. A dataclass takes several times as long."""


class State(StrEnum):
    STARTED = auto()
    PENDING = auto()
    COMPENSATING = auto()
    COMPLETED = auto()
    FAILED = auto()
    MANUAL_INTERVENTION = auto()


RESTING = (State.COMPLETED, State.FAILED, State.MANUAL_INTERVENTION)


class Phase(StrEnum):
    OPEN = auto()
    DONE = auto()
    FAILED = auto()
    SKIPPED = auto()


class Standing(StrEnum):
    """What is known of one attempt's effect."""

    RUNNING = auto()
    UNKNOWN = auto()
    DONE = auto()
    NO_EFFECT = auto()  # on its own word, or because its transaction can no longer commit
    JUDGED = auto()  # not done, on the word of a reconciler, an operator or a later attempt


class Cause(StrEnum):
    """Why an operation parks its run."""

    UNKNOWN = auto()  # nothing can speak for an attempt
    DISPUTED = auto()  # a late report contradicts what the run acted on
    UNSTORABLE = auto()  # done, without a value
    UNBOUND = auto()  # the handler's arguments cannot be made
    STRANDED = auto()  # no worker takes it
    FAILED = auto()  # it must succeed, and did not
    PIVOT = auto()  # the pivot succeeded after unwinding began
    STALLED = auto()  # a flow stood still past its deadline
    CHILD = auto()  # its child run is parked
    SUPERSEDED = auto()  # it succeeded, and so did its void or another alternative


@dataclass(frozen=True)
class Hold:
    """What parks an operation."""

    cause: Cause
    reason: str


class Code(StrEnum):
    """Of the failures that no handler has worded."""

    CANCELLED = auto()
    DEADLINE = auto()
    TIMEOUT = auto()  # of a signal, or of a request that was then voided
    OUT_OF_ATTEMPTS = auto()
    OUT_OF_ROUNDS = auto()


@dataclass(frozen=True)
class Failure:
    """Why a run unwinds, or a step falls back. `step` is None for a cancel or a deadline."""

    step: str | None
    reason: str
    code: str = ""
    data: Any = None  # filled in for handlers and `Status`; it is stored with the step

    def __str__(self) -> str:
        return f"{self.step}: {self.reason}" if self.step else self.reason


class Refusal(Struct, frozen=True, omit_defaults=True):
    """What goes with the reason of a rejection, or of an `Again`."""

    code: str = ""
    data: str | None = None  # encoded; for an `Again`, its carry
    again: float | None = None  # seconds until the next round


class Locking(StrEnum):
    WAITING = auto()
    HOLDING = auto()
    RELEASED = auto()


class Shape(Struct, frozen=True, omit_defaults=True):
    """What a step's `when`, `each` and `delay` came to."""

    skip: bool = False
    items: int = 0
    not_before: float = 0
    after: float = 0


@dataclass(frozen=True)
class Parent:
    run_id: str
    operation: str


class Child(Struct, frozen=True, omit_defaults=True):
    """A child run, as it last described itself. `reason` is why it is parked or has failed."""

    run_id: str
    sequence: int = 0
    state: State = State.STARTED
    reason: str = ""
    past_pivot: bool = False
    code: str = ""  # of its failure


class Queued(Record):
    """An attempt or lookup that waits for a worker."""

    lookup: bool
    number: int
    queue: str
    since: float


class Claim(Record):
    """A worker's right to call a handler once. A lookup is a claim on the reconciler."""

    token: str
    number: int
    key: int
    claimed_at: float
    deadline: float
    lease_until: float
    # The operation was quiet at the claim, and no late error has come since.
    quiet: bool


class Attempt(Claim, array_like=True):
    """Keeps the promises of the code that sent it, which a deploy may since have changed.

    It is stored as a list of its fields, so a new one goes last.
    """

    settle: float
    key_ttl: float | None = None  # None unless it was sent as idempotent
    standing: Standing = Standing.RUNNING
    reported: bool = False
    stopped_at: float | None = None
    atomic: bool = False
    counted: bool = False  # against `max_in_flight`, until it reports or stops
    guarded: bool = False  # by the barrier of the service that runs it
    accepted: bool = False  # its handler has returned, and a reply is to follow
    answered: bool = False  # by a reply or a barrier, so an error that it reports is no news
    unfinished: bool = False  # its task asked to be called again, and may have begun something
    replayed: bool = False  # its provider would give any resend under its key the same answer


class Emitted(Struct, frozen=True, omit_defaults=True):
    """An event of a flow. The input starts it; any other is the doing of `source`."""

    name: str
    source: str = ""
    # It came once the flow's end was decided, so its subscribers must succeed and are not undone.
    final: bool = False


class Operation(Record):
    name: str
    phase: Phase = Phase.OPEN
    result: str | None = None  # encoded; the core never looks inside
    reason: str = ""  # of the latest setback
    rejection: str | None = None  # final, once no attempt is in doubt
    hold: Hold | None = None
    queued: Queued | None = None
    key: int = 0  # generation of the idempotency key

    attempts: list[Attempt] = field(default_factory=list)
    omitted: int = 0  # attempts that are left out of the list, being just like their neighbours
    excused: int = 0  # attempts that do not count against the budget, for now
    forgiven: int = 0  # attempts that no longer count against the budget
    attempt_at: float = 0
    waiting_since: float = 0  # when it last became unknown, or an operator renewed it

    lookup: Claim | None = None
    lookups: int = 0
    asked: int = 0  # lookups since the last attempt
    asked_at: float = 0
    lookup_at: float = 0

    tolerated: bool = False  # an operator lets a late success stand that has parked the run
    heard: tuple[str, ...] = ()  # the inbox: ids of replies, and of claims that were given up

    event: int | None = None  # in a flow, the one that was delivered
    emits: str = ""  # the event that the result is
    # In a long flow: its position in the trail, its later events, and what a record holds.
    place: int | None = None
    announced: tuple[str, ...] = ()
    record: Emitted | None = None

    shape: Shape | None = None
    begun: int = 0  # items
    left_to_undo: int = 0  # items from the first that unwinding has yet to look at
    child: Child | None = None
    told_to_undo: bool = False
    told_to_finish: bool = False

    resolved_not_done: bool | None = None  # None until a repair records it; 0.1.0 never did
    refusal: Refusal | None = None
    round: int = 1
    carry: str | None = None  # encoded, from the round before
    data: str | None = None  # encoded, from its `Accepted`
    progress: tuple[float, float] | None = None  # done and total, as its handler last said
    finishes: bool = False  # its result ends the run
    fell_back: bool = False  # its next alternative has been opened
    void: str = ""  # its latest
    voided_key: int | None = None  # the latest that a void has withdrawn
    withdraws: int = 0  # for a void: the attempt of its action, until that has been withdrawn

    def copy(self) -> "Operation":
        attempts, lookup = list(map(replace, self.attempts)), self.lookup and replace(self.lookup)
        return replace(self, attempts=attempts, lookup=lookup)

    @property
    def values(self) -> list[str]:
        """All that it holds of users' encoded data."""
        refused = self.refusal.data if self.refusal else None
        return [each for each in (self.result, self.carry, self.data, refused) if each]

    def with_values(self, change: Callable[[str], str]) -> "Operation":
        refusal = self.refusal
        return replace(
            self,
            result=self.result and change(self.result),
            carry=self.carry and change(self.carry),
            data=self.data and change(self.data),
            refusal=refusal and replace(refusal, data=refusal.data and change(refusal.data)),
        )

    def having(self, *standings: Standing) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.standing in standings]

    @property
    def failure(self) -> Failure:
        """Of one that has failed."""
        code = self.refusal.code if self.refusal else ""
        return Failure(self.name.removesuffix(PREPARE), self.reason, code)

    @property
    def in_doubt(self) -> list[Attempt]:
        return self.having(Standing.RUNNING, Standing.UNKNOWN) if self.attempts else []

    @property
    def is_running(self) -> bool:
        """Whether it only waits for the report of its latest attempt."""
        is_open = self.phase is Phase.OPEN and not (self.hold or self.queued)
        return is_open and bool(self.attempts) and self.attempts[-1].standing is Standing.RUNNING

    @property
    def is_unfinished(self) -> bool:
        return any(each.unfinished and not each.atomic for each in self.attempts)

    @property
    def attempt_count(self) -> int:
        return len(self.attempts) + self.omitted

    @property
    def spent(self) -> int:
        return self.attempt_count - self.forgiven

    @property
    def had_not_done(self) -> bool:
        """Whether an operator has resolved it as not done, erring towards yes."""
        if self.resolved_not_done is None:
            # All that release 0.1.0 stored of a "not done" is a fresh budget, as of a retry.
            return self.forgiven > 0
        return self.resolved_not_done

    @property
    def next_key(self) -> int:
        return max([self.key, *(each.key for each in self.attempts)]) + 1

    def renew_budget(self, not_done: bool = False) -> None:
        """`not_done` is an operator's word on the attempts so far."""
        self.resolved_not_done = not_done or self.had_not_done
        self.forgiven, self.excused = self.attempt_count, 0

    def claim(self, token: str) -> Claim | None:
        if self.lookup and self.lookup.token == token:
            return self.lookup
        for attempt in self.attempts:
            if attempt.token == token:
                return attempt
        return None

    def quiet_at(self, settle: float) -> float:
        """When nothing that was sent can still land; infinite until every attempt has stopped."""
        at = 0.0
        for each in self.attempts:
            if each.stopped_at is None:
                return inf
            # Rule: an operation is quiet only once its last attempt has settled.
            at = max(at, each.stopped_at + max(settle, each.settle))
        return at

    def key_expiry(self, key: int) -> float:
        """Until when the provider tells repeats under this key apart from new requests."""
        sent = [attempt for attempt in self.attempts if attempt.key == key]
        if not sent or any(attempt.key_ttl is None for attempt in sent):
            # Rule: a key protects only if every attempt under it was sent as idempotent.
            return -inf
        return sent[0].claimed_at + min(attempt.key_ttl or 0 for attempt in sent)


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

    def failure_data(self, failure: Failure | None) -> str | None:
        """Encoded."""
        name = failure and failure.step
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
