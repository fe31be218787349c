"""The one vocabulary of handlers, reconcilers and operators."""

import re
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar, overload

from sagas.core.errors import DefinitionError
from sagas.definition.durations import Duration, seconds

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, init=False)
class Done(Generic[T_co]):
    """The operation took effect."""

    value: T_co
    """The operation's result."""

    @overload
    def __init__(self: "Done[None]") -> None: ...
    @overload
    def __init__(self, value: T_co) -> None: ...
    def __init__(self, value: object = None) -> None:
        object.__setattr__(self, "value", value)


class Finish(Done[T_co]):
    """Done, with this result, and the run completes: the steps not yet begun are skipped."""

    @overload
    def __init__(self: "Finish[None]") -> None: ...
    @overload
    def __init__(self, value: T_co) -> None: ...
    def __init__(self, value: Any = None) -> None:
        super().__init__(value)


@dataclass(frozen=True)
class NotDone:
    """The operation has had no effect, and may be tried again."""

    new_key: bool = False
    """Whether to change the idempotency key, once no attempt is running or unknown."""


# A subclass may set these attributes on itself, and need not call `__init__`.


class Rejected(Exception):
    """The operation had no effect, and will not be retried.

    Its reason, code and data are stored as the run's `failure`, and are never logged.
    """

    reason = "rejected"
    """Why it was rejected, in words."""
    code = ""
    """A short code for programs to check, such as "insufficient_funds"."""
    data: Any = None
    """Any details that a compensation, a fallback or the application needs."""

    def __init__(self, reason: object = None, *, code: str | None = None, data: Any = None) -> None:
        if code is not None:
            self.code = code
        if data is not None:
            self.data = data
        if reason is not None:
            self.reason = str(reason)
        super().__init__(self.reason)


class Again(Exception):
    """This round left nothing to undo. The next begins `after` that time, and has `ctx.carry`."""

    def __init__(self, after: Duration = 0, carry: Any = None) -> None:
        self.after, self.carry = seconds("Again(after=)", after), carry
        super().__init__(self.after)


class TryAgain(Exception):
    """This attempt had no effect, and the operation should be retried."""

    after: Duration | str | None = None
    """The wait, in place of the backoff: a duration, or the seconds from a `Retry-After`."""

    def __init__(self, after: Duration | str | None = None) -> None:
        super().__init__(after)
        if after is not None:
            self.after = retry_after(after)


def retry_after(after: object) -> float:
    if isinstance(after, str):
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", after.strip()):
            raise DefinitionError('TryAgain(after=) takes text only if it is seconds, such as "30"')
        after = float(after)
    return seconds("TryAgain(after=)", after)


class Unknown(Exception):
    """The attempt may or may not have taken effect. Any unexpected exception means the same."""

    reason = "the handler could not tell"
    """Why the outcome is not known, in words."""

    def __init__(self, reason: object = None) -> None:
        if reason is not None:
            self.reason = str(reason)
        super().__init__(self.reason)


class Accepted:
    """The provider has the request, and its answer will come through `sagas.reply`.

    The application finds `data` in `status.steps[name].data`.
    """

    data: Any = None

    def __init__(self, within: Duration, data: Any = None) -> None:
        self.data = data
        """What the application needs meanwhile, such as a link for the customer."""
        self.within: Duration = seconds("within", within, least=0.01)
        """How long to wait for the answer. After that, the outcome is unknown."""

    def __repr__(self) -> str:
        return f"Accepted(within={self.within})"


NotAResult = Accepted | Again | Rejected | TryAgain | Unknown | NotDone
Returned: TypeAlias = "T_co | Done[T_co] | NotAResult"
NOT_RESULTS = (Accepted, Again, Rejected, TryAgain, Unknown, NotDone)


class Unbindable(Exception):
    """From the engine's own handlers: nothing was done, and a person must fix the code."""


class Interrupted(Exception):
    """Carries what an async handler returned or raised, when some of its work has no outcome."""

    def __init__(self, said: object, when: str) -> None:
        super().__init__()
        self.said, self.when = said, when
