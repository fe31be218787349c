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
    """What a handler gets by naming `ctx`."""

    run_id: str
    step: str
    attempt: int
    command_key: str  # new for each attempt: never give it to a provider
    idempotency_key: str  # the same for each attempt: give this one to the provider
    action_key: str  # the idempotency key of the action, for its compensation or void
    deadline: datetime
    event: Event | None = None  # in a flow, the one that this step was given
    round: int = 1
    carry: Any = field(default=None, repr=False)  # from the `Again` of the round before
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
