"""What can happen to a run, and what the state machine asks for in return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto

from sagas.core import keys
from sagas.core.plan import Subscription
from sagas.core.state import State


class Outcome(StrEnum):
    DONE = auto()
    REJECTED = auto()
    TRY_AGAIN = auto()
    NOT_DONE = auto()
    UNKNOWN = auto()
    ACCEPTED = auto()  # a reply is to follow
    UNBOUND = auto()  # not entered: its arguments cannot be made
    HANDED_BACK = auto()  # not entered: the claim grew old first


@dataclass(frozen=True)
class Answer:
    """What a handler, reconciler or operator said. Done without a value could not be stored."""

    outcome: Outcome
    reason: str = ""
    value: str | None = None
    after: float | None = None
    new_key: bool = False
    emits: str = ""  # the event that the value is


@dataclass(frozen=True)
class Start:
    pass


@dataclass(frozen=True)
class Take:
    """A worker asks for queued work. It has the claim if the run then holds its token."""

    operation: str
    lookup: bool
    number: int
    token: str
    lease: float
    guarded: bool = False


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Emit:
    """The application adds an event to a flow. The same event and `id` count once."""

    id: str
    answer: Answer


@dataclass(frozen=True)
class Tick:
    """Time has passed. Carries what the sweeper knows of the workers."""

    leases: Mapping[str, float] = field(default_factory=dict)  # by claim token
    served: Mapping[tuple[str, str], float] = field(default_factory=dict)  # by queue and task
    # Workers that were cut off from the database are not counted as gone before this time.
    grace_until: float = 0
    subscriptions: Mapping[str, Sequence[Subscription]] = field(default_factory=dict)  # by flow


@dataclass(frozen=True)
class Cancel:
    reason: str = ""


@dataclass(frozen=True)
class Renew:
    """The operator's `retry`."""

    reason: str = ""


@dataclass(frozen=True)
class Resolve:
    operation: str
    answer: Answer
    reason: str = ""


Event = Start | Take | Report | Finding | Reply | Emit | Tick | Cancel | Renew | Resolve


@dataclass(frozen=True)
class Entry:
    """A line of history. `detail` may hold users' words, so it is stored and never logged."""

    event: str
    state: State
    operation: str | None = None
    attempt: int | None = None
    detail: str = ""


@dataclass(frozen=True)
class Message:
    run_id: str
    saga: str
    operation: str
    lookup: bool
    number: int
    queue: str
    timeout: float
    remote: str = ""

    @property
    def id(self) -> str:
        return keys.command_key(self.run_id, self.operation, self.number, self.lookup)

    @property
    def task(self) -> str:
        return keys.task_name(self.saga, self.operation, self.lookup)


@dataclass(frozen=True)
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
        return keys.event_id(self.run_id, f"lifecycle/{self.sequence}")


@dataclass(frozen=True)
class Effects:
    """What to commit with the new state. Messages are published only after that."""

    changed: frozenset[str] = frozenset()  # names of operations
    history: tuple[Entry, ...] = ()
    send: tuple[Message, ...] = ()
    withdraw: tuple[Message, ...] = ()
    notices: tuple[Notice, ...] = ()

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
        )
