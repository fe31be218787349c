"""What can be made to go wrong, and a way to write that down."""

import re
from collections.abc import Iterable
from enum import StrEnum, auto
from typing import NamedTuple

from sagas.core.errors import InvalidInput
from sagas.definition.names import suggestion


class Fault(StrEnum):
    """Something that a test can make go wrong in an attempt."""

    REJECTED = auto()
    """The provider says no. The handler is not called."""
    TRY_AGAIN = auto()
    """The provider is busy. The handler is not called."""
    ERROR_BEFORE = auto()
    """The request is lost."""
    ERROR_AFTER = auto()
    """The request takes effect, and the reply is lost."""
    CRASH_BEFORE = auto()
    """The worker dies before the effect."""
    CRASH_AFTER = auto()
    """The worker dies after the effect."""
    TIMEOUT = auto()
    """The effect happens just after the deadline, and is reported late."""
    DUPLICATE = auto()
    """The message is delivered twice."""
    CANCEL = auto()
    """The run is cancelled during the attempt."""
    FREEZE = auto()
    """The worker freezes before the effect, and wakes when everything else is over."""


class Injection(NamedTuple):
    operation: str
    attempt: int | None  # None is every one
    fault: Fault

    def __str__(self) -> str:
        return f"{self.operation}#{self.attempt or '*'}={self.fault}"


def fault_named(name: str) -> Fault:
    if name not in set(Fault):
        raise InvalidInput(f"there is no fault {name!r}. {suggestion(str(name), Fault)}")
    return Fault(name)


def written(schedule: Iterable[Injection]) -> str:
    return " ".join(map(str, schedule))


def parsed(schedule: str) -> tuple[Injection, ...]:
    injections = []
    for word in schedule.split():
        found = re.fullmatch(r"([^#=]+)(?:#([1-9]\d*|\*))?=(\w+)", word)
        if not found:
            raise InvalidInput(f"{word!r} is not a fault, which reads like charge#1=error_after")
        attempt = None if found[2] == "*" else int(found[2] or 1)
        injections.append(Injection(found[1], attempt, fault_named(found[3])))
    return tuple(injections)
