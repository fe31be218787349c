"""What can happen to a run, and what the state machine asks for in return.

None of these is ever changed. The ones that every step makes are not frozen, since a frozen
dataclass takes four times as long to make.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto

from sagas.core import keys
from sagas.core.plan import Policy, Subscription
from sagas.core.state import Child, Shape, State


class Outcome(StrEnum):
    DONE = auto()
    REJECTED = auto()
    TRY_AGAIN = auto()
    NOT_DONE = auto()
    UNKNOWN = auto()
    ACCEPTED = auto()  # a reply is to follow
    UNBOUND = auto()  # not entered: its arguments cannot be made
    HANDED_BACK = auto()  # not entered: the claim grew old first


@dataclass(slots=True)
class Answer:
    """What a handler, reconciler or operator said. Done without a value could not be stored."""

    outcome: Outcome
    reason: str = ""
    value: str | None = None
    after: float | None = None
    new_key: bool = False
    emits: str = ""  # the event that the value is
    shape: Shape | None = None  # from a `prepare`
    child: str = ""  # the run that it started


@dataclass(frozen=True)
class Start:
    pass


@dataclass(slots=True)
class Take:
    """A worker asks for queued work. It has the claim if the run then holds its token."""

    operation: str
    lookup: bool
    number: int
    token: str
    lease: float
    guarded: bool = False


@dataclass(slots=True)
class Report:
    """An attempt ended. Sending it twice changes nothing."""

    operation: str
    token: str
    answer: Answer


@dataclass(frozen=True)
class Finding:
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


class Errand(StrEnum):
    NEWS = auto()  # from a child to its parent
    UNDO = auto()  # from a parent to its child
    ADMIT = auto()  # to a run that now holds its locks
    # These two are for the store, which has the queues for locks and limits.
    LOCKS = auto()  # this run has come to want its locks, or is done with them
    VACATE = auto()  # an attempt no longer counts as in flight


@dataclass(frozen=True)
class Letter:
    """How one run's commit reaches another: through the outbox, at least once, in any order."""

    id: str
    errand: Errand
    run_id: str
    subject: str = ""  # the parent's operation, or the limited task
    token: str = ""
    tenure: int = 0
    child: Child | None = None
    results: str | None = None


@dataclass(frozen=True)
class Tick:
    """Time has passed. Carries what the sweeper knows of the workers."""

    leases: Mapping[str, float] = field(default_factory=dict)  # by claim token
    served: Mapping[tuple[str, str], float] = field(default_factory=dict)  # by queue and task
    # Workers that were cut off from the database are not counted as gone before this time.
    grace_until: float = 0
    subscriptions: Mapping[str, Sequence[Subscription]] = field(default_factory=dict)  # by flow
    gated: Collection[str] = ()  # tasks whose work waits for a limit or a pause, not for a worker


@dataclass(frozen=True)
class Cancel:
    reason: str = ""
    by: str = ""


@dataclass(frozen=True)
class Renew:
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
    | Take
    | Report
    | Finding
    | Reply
    | Emit
    | Signal
    | Letter
    | Tick
    | Cancel
    | Renew
    | Resolve
)


@dataclass(slots=True)
class Entry:
    """A line of history. `detail` may hold users' words, so it is stored and never logged."""

    event: str
    state: State
    operation: str | None = None
    attempt: int | None = None
    detail: str = ""
    by: str = ""  # the person, for an operator's verb


@dataclass(slots=True)
class Message:
    run_id: str
    saga: str
    operation: str
    lookup: bool
    number: int
    queue: str
    timeout: float
    remote: str = ""
    batchable: bool = False
    claimable_ahead: bool = False

    @property
    def id(self) -> str:
        return keys.command_key(self.run_id, self.operation, self.number, self.lookup)

    @property
    def task(self) -> str:
        return keys.task_name(self.saga, self.operation, self.lookup)


@dataclass(slots=True)
class Notice:
    """A lifecycle event, for whoever listens."""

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


@dataclass(slots=True)
class Offer:
    """A worker that reports will take the first new work that suits it, in the same commit."""

    token: str
    lease: float
    suits: Callable[[Message], bool]


@dataclass(slots=True)
class Admission:
    """The attempt that a commit claims, which a pause or a limit may forbid."""

    task: str
    token: str
    message_id: str
    policy: Policy


@dataclass(slots=True)
class Effects:
    """What to commit with the new state. Messages are published only after that."""

    changed: frozenset[str] = frozenset()  # names of operations
    history: tuple[Entry, ...] = ()
    send: tuple[Message, ...] = ()
    withdraw: tuple[Message, ...] = ()
    notices: tuple[Notice, ...] = ()
    letters: tuple[Letter, ...] = ()
    claims: Admission | None = None

    def __bool__(self) -> bool:
        return bool(self.changed or self.history)

    def then(self, later: "Effects") -> "Effects":
        """Both decisions as one commit: a message that is claimed at once is never sent."""
        unsent = {each.id for each in self.send} & {each.id for each in later.withdraw}
        return Effects(
            self.changed | later.changed,
            self.history + later.history,
            tuple(each for each in self.send if each.id not in unsent) + later.send,
            self.withdraw + tuple(each for each in later.withdraw if each.id not in unsent),
            self.notices + later.notices,
            self.letters + later.letters,
            self.claims or later.claims,
        )
