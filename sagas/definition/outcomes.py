"""The one vocabulary of handlers, reconcilers and operators."""

from dataclasses import dataclass
from typing import Generic, TypeVar, overload

from sagas.definition.durations import Duration, seconds

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, init=False)
class Done(Generic[T_co]):
    """The effect exists, and this is its result."""

    value: T_co

    @overload
    def __init__(self: "Done[None]") -> None: ...
    @overload
    def __init__(self, value: T_co) -> None: ...
    def __init__(self, value: object = None) -> None:
        object.__setattr__(self, "value", value)


@dataclass(frozen=True)
class NotDone:
    """There is no effect. Only an operator can ask for a `new_key`."""

    new_key: bool = False


class Rejected(Exception):
    """No effect, and final. The reason is stored with the run, and never logged."""

    def __init__(self, reason: object = "rejected") -> None:
        super().__init__(reason)
        self.reason = str(reason)


class TryAgain(Exception):
    """No effect from this attempt. `after` replaces the backoff."""

    def __init__(self, after: Duration | None = None) -> None:
        super().__init__(after)
        self.after = None if after is None else seconds("after", after)


class Unknown(Exception):
    """There may or may not be an effect, as after any other exception."""

    def __init__(self, reason: object = "the handler could not tell") -> None:
        super().__init__(reason)
        self.reason = str(reason)


class Accepted:
    """The provider has the request, and its answer will come through `sagas.reply`."""

    def __init__(self, within: Duration) -> None:
        self.within = seconds("within", within, least=0.01)

    def __repr__(self) -> str:
        return f"Accepted(within={self.within:g})"


class Unbindable(Exception):
    """From the engine's own handlers: nothing was done, and a person must fix the code."""
