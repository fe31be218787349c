"""What crosses the broker between a saga and a service. Users' data has a field of its own."""

from typing import Annotated, Any, Literal, TypeVar

from kombu import Queue
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from sagas.core.events import Answer, Outcome
from sagas.core.keys import task_name
from sagas.definition.calls import MAX_CODE, MAX_REASON
from sagas.definition.context import Event
from sagas.definition.durations import LONGEST
from sagas.definition.tracebacks import MAX_TRACEBACK

T = TypeVar("T", bound=BaseModel)

RESPONSES = "sagas.responses."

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
    def task(self) -> str:
        return task_name(self.saga, self.operation, self.lookup)


class Command(Envelope):
    address: Address
    data: dict[str, Any]
    sent_at: float = 0  # on the database's clock
    headers: str = ""  # the run's, encoded
    carry: str | None = None  # encoded
    untyped: dict[str, str] = {}  # the arguments that are a "failure" or "data"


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
        return Answer(**dict(self))


class ClaimRequest(Envelope):
    kind: Literal["claim"] = "claim"
    address: Address
    token: Token
    guarded: bool
    sent_at: float = 0  # of the command, which shows how far the service has come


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


class Response(Envelope):
    id: Token
    grant: Grant | None = None
    changed: bool = False
    error: tuple[str, str] | None = None  # its type and message


def parse(kind: type[T], text: object) -> T:
    try:
        if isinstance(text, str | bytes):
            return kind.model_validate_json(text)
    except ValidationError:
        pass
    raise Malformed  # out here, so that the error which quotes the message is not chained


def inbox_of(saga: str) -> Queue:
    return Queue(f"sagas.inbox.{saga}")
