"""States, attempts and operations. Times are seconds since the epoch on the database's clock."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from math import inf
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from sagas.core.plan import PREPARE


class Record(Struct, omit_defaults=True, gc=False):
    """For what every step makes, copies or stores. A dataclass takes several times as long."""


class State(StrEnum):
    """The state of a run. Each member is also a string, such as "completed"."""

    STARTED = auto()
    """The run is stored, and no worker has begun it."""
    PENDING = auto()
    """The run is working through its steps."""
    COMPENSATING = auto()
    """The run is undoing its steps."""
    COMPLETED = auto()
    """The run has succeeded."""
    FAILED = auto()
    """The run did not succeed, and every compensation is done."""
    MANUAL_INTERVENTION = auto()
    """The run is parked, and waits for a person."""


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
    CHILD = auto()  # its child run is parked, or has reopened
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
    KEY_TAKEN = auto()  # a child's, by another run


@dataclass(frozen=True)
class Failure:
    """Why a run unwinds or is parked, or why a step falls back."""

    step: str | None
    """The step that failed. It is None if none of the run's own did, as after a cancel."""
    reason: str
    """What went wrong, in words."""
    code: str = ""
    """The rejection's code, or one of the engine's, such as "cancelled". It may be empty."""
    data: Any = None
    """The rejection's data. It is stored with the step, and filled in for handlers and `Status`."""

    def __str__(self) -> str:
        return f"{self.step}: {self.reason}" if self.step else self.reason


class Refusal(Struct, frozen=True, omit_defaults=True):
    """What goes with the reason of a rejection, or of an `Again`."""

    code: str = ""
    data: str | None = None  # encoded; for an `Again`, its carry
    again: float | None = None  # seconds until the next round


class Shape(Struct, frozen=True, omit_defaults=True):
    """What a step's `when`, `each` and `delay` came to."""

    skip: bool = False
    items: int = 0
    not_before: float = 0
    after: float = 0


class Child(Struct, frozen=True, omit_defaults=True):
    """A child run, as it last described itself. `reason` is why it is parked or has failed."""

    run_id: str
    sequence: int = 0
    state: State = State.STARTED
    reason: str = ""
    past_pivot: bool = False
    code: str = ""  # of its failure
    cancelled: bool = False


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
    extra_round: bool = False  # an operator has retried it when it was out of rounds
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
    def surplus(self) -> list[Attempt]:
        """The attempts that may yet take effect, though it is done under another key."""
        others = [each for each in self.in_doubt if each.key != self.key]
        return others if self.phase is Phase.DONE else []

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
