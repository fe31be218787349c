"""What can happen to a run, and what the state machine asks for in return.

None of these is changed once its decision has been made.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto

from msgspec import Struct

from sagas.core import keys
from sagas.core.plan import Policy, Subscription
from sagas.core.run import DEFAULT_PRIORITY
from sagas.core.state import Child, Failure, Record, Shape, State


class Outcome(StrEnum):
    DONE = auto()
    REJECTED = auto()
    AGAIN = auto()  # as rejected, for this round only
    TRY_AGAIN = auto()
    NOT_DONE = auto()
    UNKNOWN = auto()
    ACCEPTED = auto()  # a reply is to follow
    UNBOUND = auto()  # not entered: its arguments cannot be made
    HANDED_BACK = auto()  # not entered: the claim grew old first


EFFECTS = (Outcome.DONE, Outcome.ACCEPTED)
REFUSALS = (Outcome.REJECTED, Outcome.AGAIN)  # no effect, and the last word under their key


class TaskRetry(StrEnum):
    """What one of the project's tasks did with `self.retry()`. It counts those by itself."""

    AFTER_ERROR = auto()
    UNFINISHED = auto()  # with no error, as when it polls; it may have begun something
    EXHAUSTED = auto()


class Answer(Record):
    """What a handler, reconciler or operator said. Done without a value could not be stored."""

    outcome: Outcome
    reason: str = ""
    value: str | None = None
    after: float | None = None
    new_key: bool = False  # the provider would give this answer again under the same key
    emits: str = ""  # the event that the value is
    shape: Shape | None = None  # from a `prepare`
    child: str = ""  # the run that it started
    network_error: bool = False  # why it did not succeed, as opposed to a bug in the handler
    error: str = ""  # the traceback of an unexpected exception, which may quote a payload
    task_retry: TaskRetry | None = None
    code: str = ""  # of a rejection
    data: str | None = None  # encoded: that of a rejection or an acceptance, or a round's carry
    finishes: bool = False  # the value ends the run
    progress: tuple[float, float] | None = None


@dataclass(frozen=True)
class Start:
    pass


class ClaimRequested(Record):
    """A worker asks for queued work. It has the claim if the run then holds its token."""

    operation: str
    lookup: bool
    number: int
    token: str
    lease: float
    guarded: bool = False
    ahead: bool = False  # a service will not enter its handler at once


class Report(Record, tag=True):
    """An attempt ended. Sending it twice changes nothing."""

    operation: str
    token: str
    answer: Answer


class ReconcileResult(Record, tag=True):
    """A lookup under the key of generation `key` ended."""

    operation: str
    token: str
    key: int
    answer: Answer


@dataclass(frozen=True)
class Reply:
    """The provider's word on the key of generation `key`. The same `id` counts once."""

    operation: str
    key: int
    id: str
    answer: Answer
    anonymous: bool = False  # its sender gave no id, so it may only look like a repeat


@dataclass(frozen=True)
class Emit:
    """The application adds an event to a flow. The same event and `id` count once."""

    id: str
    answer: Answer


@dataclass(frozen=True)
class Signal:
    step: str
    value: str
    by: str = ""


class MessageKind(StrEnum):
    NEWS = auto()  # from a child to its parent
    UNDO = auto()  # from a parent to its child
    FINISH = auto()  # likewise
    ADMIT = auto()  # to a run that now holds its locks
    LOCKS = auto()  # to the queues for locks: this run has joined them, or left them


class InternalMessage(Struct, frozen=True, omit_defaults=True):
    """How one run's commit reaches another: through the outbox, at least once, in any order."""

    id: str
    kind: MessageKind
    run_id: str
    subject: str = ""  # the parent's operation
    tenure: int = 0
    child: Child | None = None
    results: str | None = None  # of a run that has failed or unwinds, the data of its failure
    failure: Failure | None = None  # of a parent that unwinds


@dataclass(frozen=True)
class Tick:
    """Time has passed. Carries what the sweeper knows of the workers."""

    leases: Mapping[str, float] = field(default_factory=dict)  # by claim token
    served: Mapping[tuple[str, str], float] = field(default_factory=dict)  # by queue and task
    # Workers that were cut off from the database have until this time to renew and to report.
    grace_until: float = 0
    subscriptions: Mapping[str, Sequence[Subscription]] = field(default_factory=dict)  # by flow
    held_back: Collection[str] = ()  # tasks that wait for a limit or a pause, not for a worker


@dataclass(frozen=True)
class Cancel:
    reason: str = ""
    by: str = ""


@dataclass(frozen=True)
class FinishRequested:
    reason: str = ""
    by: str = ""


@dataclass(frozen=True)
class WakeRequested:
    reason: str = ""
    by: str = ""


@dataclass(frozen=True)
class RetryRequested:
    """The operator's `retry`."""

    reason: str = ""
    by: str = ""


@dataclass(frozen=True)
class Resolve:
    """`attempt` and `cause` are what the operator saw: the latest attempt, and why it parked."""

    operation: str
    answer: Answer
    reason: str = ""
    by: str = ""
    attempt: int | None = None
    cause: str | None = None


Event = (
    Start
    | ClaimRequested
    | Report
    | ReconcileResult
    | Reply
    | Emit
    | Signal
    | InternalMessage
    | Tick
    | Cancel
    | FinishRequested
    | WakeRequested
    | RetryRequested
    | Resolve
)


class Entry(Record, array_like=True):
    """A line of history. `detail` may hold users' words, so it is stored and never logged.

    It is stored as a list of its fields, so a new one goes last.
    """

    event: str
    state: State
    operation: str | None = None
    attempt: int | None = None
    detail: str = ""
    by: str = ""  # the person, for an operator's verb
    error: str = ""  # as in `Answer`; only for those who may see payloads


class Work(Record):
    """An attempt or a lookup that is ready for a worker."""

    run_id: str
    saga: str
    operation: str
    lookup: bool
    number: int
    queue: str
    timeout: float
    remote: str = ""
    priority: int = DEFAULT_PRIORITY
    tenant: int = 0

    @property
    def id(self) -> str:
        return keys.command_key(self.run_id, self.operation, self.number, self.lookup)

    @property
    def task(self) -> str:
        return keys.task_name(self.saga, self.operation, self.lookup)


class LifecycleEvent(Record):
    """That a run has completed or failed, for whoever listens."""

    run_id: str
    saga: str
    type: str
    state: State
    sequence: int
    at: float
    fields: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        """In the outbox."""
        return f"{self.run_id}:notice/{self.sequence}"

    @property
    def event_id(self) -> str:
        return keys.event_id(self.run_id, f"lifecycle/{self.sequence}")


class Offer(Record):
    """A worker that reports will claim the first new work on its queue, in the same commit."""

    token: str
    lease: float
    queue: str
    refused: Collection[str] = ()  # tasks
    only: str | None = None

    def takes(self, queue: str, task: str) -> bool:
        return queue == self.queue and task not in self.refused and self.only in (None, task)


class Admission(Record):
    """An attempt that a commit claims, which a pause or a limit may forbid."""

    operation: str
    task: str
    token: str
    policy: Policy


class Effects(Record):
    """What to commit with the new state."""

    changed: frozenset[str] = frozenset()  # names of operations
    history: tuple[Entry, ...] = ()
    send: tuple[Work, ...] = ()
    withdraw: tuple[Work, ...] = ()
    lifecycle: tuple[LifecycleEvent, ...] = ()
    messages: tuple[InternalMessage, ...] = ()
    claims: tuple[Admission, ...] = ()
    released: tuple[str, ...] = ()  # tokens of attempts that no longer count as in flight

    def __bool__(self) -> bool:
        return bool(self.changed or self.history)

    def then(self, later: "Effects") -> "Effects":
        """Both decisions as one commit. Work that one adds and the other removes is in neither."""
        return Effects(
            self.changed | later.changed,
            self.history + later.history,
            _without(self.send, later.withdraw) + _without(later.send, self.withdraw),
            _without(self.withdraw, later.send) + _without(later.withdraw, self.send),
            self.lifecycle + later.lifecycle,
            self.messages + later.messages,
            self.claims + later.claims,
            self.released + later.released,
        )


def _without(work: tuple[Work, ...], others: tuple[Work, ...]) -> tuple[Work, ...]:
    return tuple(each for each in work if each not in others) if work and others else work
