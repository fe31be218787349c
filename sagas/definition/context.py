from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING

from sagas.core.errors import SagaError

if TYPE_CHECKING:
    from sqlalchemy import Connection


@dataclass(frozen=True)
class Event:
    """An event of a flow. `causation_id` is the id of the event that led to it."""

    name: str
    id: str
    causation_id: str | None


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a handler gets by naming `ctx`."""

    run_id: str
    step: str
    attempt: int
    command_key: str  # new for each attempt: never give it to a provider
    idempotency_key: str  # the same for each attempt: give this one to the provider
    action_key: str  # the idempotency key of the step's action
    deadline: datetime
    event: Event | None = None  # in a flow, the one that this step was given
    _connection: "Connection | None" = field(default=None, repr=False)

    @property
    def connection(self) -> "Connection":
        """The open transaction of an atomic operation."""
        if self._connection is None:
            raise SagaError(
                "ctx.connection exists only in an operation with atomic=True or a barrier"
            )
        return self._connection
