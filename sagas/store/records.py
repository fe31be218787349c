"""The stored format of the core's data: its records as JSON, which may leave out default values.

Renaming or moving a field, or changing a default, changes what stored runs mean and needs a
migration.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from json import dumps
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, json, structs
from pydantic_core import from_json, to_json

from sagas.core.cached import cached_property
from sagas.core.errors import SagaError
from sagas.core.events import Entry, InternalMessage, LifecycleEvent
from sagas.core.plan import Plan, Subscription
from sagas.core.run import Progress
from sagas.core.state import Attempt, Operation

T = TypeVar("T")

# A list may leave out its last defaults, which msgspec reads but does not write.
_NO_FLAGS = ",false" * 7 + "]]}"  # of the last attempt in an operation
_NO_WORDS = ',"","",""]'  # in an entry


def _plain(value: Any) -> object:
    """Users' text and numbers may be of a subclass, such as Django's `SafeString`."""
    return from_json(to_json(value))


encode = json.Encoder(enc_hook=_plain).encode


class Format(Generic[T]):
    def __init__(self, kind: Any, upgrade: Callable[[Any], Any] | None = None) -> None:
        """`upgrade` turns the JSON that release 0.1.0 stored into today's."""
        self._decode: Callable[[str | bytes], T] = json.Decoder(kind, strict=False).decode
        self._upgrade = upgrade

    def load(self, text: str) -> T:
        try:
            return self._decode(text)
        except DecodeError as error:
            problem = str(error)  # which names a place and a type
        if self._upgrade:
            with suppress(DecodeError, TypeError, AttributeError):
                return self._decode(encode(self._upgrade(json.decode(text))))
        raise SagaError(f"a stored record is damaged, or is from a newer release: {problem}")

    def dump(self, value: T) -> str:
        text = encode(value)
        return text.decode() if text.isascii() else dumps(json.decode(text), separators=(",", ":"))


def _from_named(kind: Callable[..., T], named: list[dict[str, Any]]) -> list[T]:
    return [kind(**each) for each in named]


def _with_named_attempts(operation: dict[str, Any]) -> dict[str, Any]:
    return operation | {"attempts": _from_named(Attempt, operation.get("attempts", []))}


PLAN: Format[Plan] = Format(Plan)
PROGRESS: Format[Progress] = Format(Progress)
OPERATION: Format[Operation] = Format(Operation, _with_named_attempts)
ENTRIES: Format[tuple[Entry, ...]] = Format(tuple[Entry, ...], partial(_from_named, Entry))
INTERNAL_MESSAGE: Format[InternalMessage] = Format(InternalMessage)
LIFECYCLE_EVENT: Format[LifecycleEvent] = Format(LifecycleEvent)
SUBSCRIPTION: Format[Subscription] = Format(Subscription)


def without_result(operation: Operation) -> str:
    """A result is stored apart, so that it is not escaped and a long one need not be read."""
    text = OPERATION.dump(structs.replace(operation, result=None))
    return text[: -len(_NO_FLAGS)] + "]]}" if text.endswith(_NO_FLAGS) else text


def history_line(entries: tuple[Entry, ...]) -> str:
    # Two quotes after a comma cannot be part of a string.
    return ENTRIES.dump(entries).replace(_NO_WORDS, "]")


@dataclass(frozen=True)
class PlanRecord:
    plan: Plan

    @cached_property
    def body(self) -> str:
        return PLAN.dump(self.plan)

    @cached_property
    def id(self) -> str:
        return sha256(self.body.encode()).hexdigest()[:32]
