from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING

from sagas.core.errors import SagaError

if TYPE_CHECKING:
    from sqlalchemy import Connection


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
    _connection: "Connection | None" = field(default=None, repr=False)

    @property
    def connection(self) -> "Connection":
        """The open transaction of an atomic operation."""
        if self._connection is None:
            raise SagaError("ctx.connection exists only in an operation with atomic=True")
        return self._connection
