from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from math import isfinite
from typing import TYPE_CHECKING, Any

from sagas.core.errors import InvalidInput, SagaError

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
    """What a handler knows about its attempt. To get it, name a parameter `ctx`."""

    run_id: str
    """The id of the run."""
    step: str
    """The name of the step."""
    attempt: int
    """The number of this attempt, counted from 1."""
    command_key: str
    """The Celery task id. It changes with each attempt, so never give it to a provider."""
    idempotency_key: str
    """An id that stays the same across retries. Give this one to the provider."""
    action_key: str
    """In a compensation or a void, the idempotency key that the step's action used."""
    deadline: datetime
    """When this attempt's `timeout` ends."""
    event: Event | None = None
    """In a flow, the event that this step was given."""
    round: int = 1
    """The number of this round, counted from 1."""
    carry: Any = field(default=None, repr=False)
    """The `carry` of the `Again` that ended the previous round, or None."""
    _on_progress: Callable[[tuple[float, float]], object] | None = field(default=None, repr=False)
    _connection: "Connection | None" = field(default=None, repr=False)

    @property
    def connection(self) -> "Connection":
        """The open transaction of an atomic operation."""
        if self._connection is None:
            raise SagaError(
                "ctx.connection exists only in an operation with atomic=True or a barrier"
            )
        return self._connection

    def progress(self, done: float, total: float) -> None:
        """For `status.steps[name].progress`. It does not block, and may be called at any rate."""
        try:
            pair = _number(done), _number(total)
        except (TypeError, ValueError, OverflowError):
            raise InvalidInput("ctx.progress takes two finite numbers") from None
        if self._on_progress:
            self._on_progress(pair)


def _number(value: float) -> float:
    if not isfinite(value):
        raise ValueError
    return float(value)
