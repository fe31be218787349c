"""What crosses the broker between a saga and a service. Users' data has a field of its own.

A message is a list, with one line of JSON for each item. So each is read, or dropped, by itself.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from kombu import Queue
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from sagas.core.events import Answer, Outcome
from sagas.core.keys import command_key, task_name
from sagas.definition.calls import MAX_CODE, MAX_REASON
from sagas.definition.context import Context, Event
from sagas.definition.durations import LONGEST
from sagas.definition.tracebacks import MAX_TRACEBACK

T = TypeVar("T", bound=BaseModel)

RESPONSES = "sagas.responses."
MAX_LIST = 100  # items in a message
MAX_LIST_SIZE = 256 * 1024  # characters; a larger item goes alone

Uuid = Annotated[str, Field(pattern=r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:\[\]-]{1,200}$")]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Seconds = Annotated[float, Field(ge=0, le=LONGEST)]


class Malformed(Exception):
    pass


class Envelope(BaseModel):
    model_config = ConfigDict(
        strict=True, frozen=True, defer_build=True, ser_json_inf_nan="constants"
    )


class Address(Envelope):
    """The correlation fields."""

    run_id: Uuid
    saga: Name
    operation: Name
    lookup: bool
    number: Count

    @property
    def id(self) -> str:
        return command_key(self.run_id, self.operation, self.number, self.lookup)

    @property
    def task(self) -> str:
        return task_name(self.saga, self.operation, self.lookup)


class Command(Envelope):
    address: Address
    data: dict[str, Any]
    sent_at: float = 0  # on the database's clock
    headers: str = ""  # the run's, encoded
    carry: str | None = None  # encoded
    untyped: dict[str, str] = {}  # the arguments that are a "failure" or "data"
    ahead: bool = False  # it may be claimed before its handler can begin


class Said(Envelope):
    outcome: Outcome
    reason: Annotated[str, Field(max_length=MAX_REASON)]
    value: str | None
    after: Seconds | None
    emits: Annotated[str, Field(max_length=200)]
    network_error: bool = False
    new_key: bool = False
    error: Annotated[str, Field(max_length=MAX_TRACEBACK)] = ""
    code: Annotated[str, Field(max_length=MAX_CODE)] = ""
    data: str | None = None
    finishes: bool = False
    progress: tuple[FiniteFloat, FiniteFloat] | None = None

    @classmethod
    def of(cls, answer: Answer) -> "Said":
        return cls(**{name: getattr(answer, name) for name in cls.model_fields})

    @property
    def answer(self) -> Answer:
        return Answer(**vars(self))


class ClaimRequest(Envelope):
    kind: Literal["claim"] = "claim"
    address: Address
    token: Token
    guarded: bool
    sent_at: float = 0  # of the command, which shows how far the service has come
    ahead: bool = False  # its handler waits for others


class ReportRequest(Envelope):
    kind: Literal["report"] = "report"
    address: Address
    token: Token
    key: Count
    said: Said


class ReplyRequest(Envelope):
    """`sagas.reply`, from a service without the saga database."""

    kind: Literal["reply"] = "reply"
    key: Uuid
    id: Annotated[str, Field(max_length=MAX_REASON)]
    said: Said


class Request(Envelope):
    id: Token
    respond_to: Annotated[str, Field(pattern=r"^sagas\.responses\.[0-9a-f]{16}$")]
    body: Annotated[ClaimRequest | ReportRequest | ReplyRequest, Field(discriminator="kind")]
    room: Count = 0  # for so many such commands in one message; 0 if it cannot tell


class Grant(Envelope):
    """The right to call the handler once, within `seconds` of having asked."""

    seconds: Seconds
    key: Count
    renewed: Count  # attempts up to this one came before an operator's retry
    undoes_guarded: bool  # a compensation whose action the same service's barrier has seen
    follows_unknown: bool = False  # an earlier attempt may have had its effect
    # The handler's context.
    step: str
    attempt: Count
    command_key: str
    idempotency_key: Uuid
    action_key: Uuid
    deadline: AwareDatetime
    event: Event | None
    round: Count = 1


CONTEXT = tuple(name for name in Grant.model_fields if name in Context.__dataclass_fields__)


class Response(Envelope):
    id: Token
    grant: Grant | None = None
    changed: bool = False
    error: tuple[str, str] | None = None  # its type and message


def build_models() -> None:
    """Before a worker's threads use them. A child forked during a build inherits its held lock."""
    for model in Envelope.__subclasses__():
        model.model_rebuild()


def parse(kind: type[T], text: object) -> T:
    try:
        if isinstance(text, str | bytes):
            return kind.model_validate_json(text)
    except ValidationError:
        pass
    raise Malformed  # out here, so that the error which quotes the message is not chained


def parse_list(kind: type[T], text: object) -> tuple[list[T], int]:
    """The items, and how many more were malformed."""
    lines: list[Any] = [text]
    if isinstance(text, str | bytes):
        lines = (text.encode(errors="replace") if isinstance(text, str) else text).split(b"\n")
    items = []
    for line in lines:
        with suppress(Malformed):
            items.append(parse(kind, line))
    return items, len(lines) - len(items)


def in_lists(lines: Iterable[str], most: int = MAX_LIST) -> Iterator[list[str]]:
    """Divides items, in order, among messages."""
    some, size = list[str](), 0
    for line in lines:
        if some and (len(some) >= most or size + len(line) > MAX_LIST_SIZE):
            yield some
            some, size = [], 0
        some.append(line)
        size += len(line) + 1
    if some:
        yield some


def inbox_of(saga: str) -> Queue:
    return Queue(f"sagas.inbox.{saga}")
