"""The stored format of the core's data: its dataclasses as JSON, without default values.

Renaming a field or changing a default changes what stored runs mean, and needs a migration.
"""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from sagas.core.cached import cached_property
from sagas.core.events import Entry, InternalMessage, LifecycleEvent
from sagas.core.plan import Plan, Subscription
from sagas.core.state import Operation, Progress

T = TypeVar("T")


class Format(Generic[T]):
    def __init__(self, kind: Any, exclude: set[str] | None = None) -> None:
        self._kind, self._exclude = kind, exclude

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        return TypeAdapter(self._kind)

    def dump(self, value: T) -> str:
        return self._adapter.serializer.to_json(
            value, exclude=self._exclude, exclude_defaults=True, ensure_ascii=True
        ).decode()

    def load(self, stored: str) -> T:
        found: T = self._adapter.validator.validate_json(stored)
        return found


PLAN: Format[Plan] = Format(Plan)
PROGRESS: Format[Progress] = Format(Progress)
OPERATION: Format[Operation] = Format(Operation, exclude={"result"})
ENTRIES: Format[tuple[Entry, ...]] = Format(tuple[Entry, ...])
INTERNAL_MESSAGE: Format[InternalMessage] = Format(InternalMessage)
LIFECYCLE_EVENT: Format[LifecycleEvent] = Format(LifecycleEvent)
SUBSCRIPTION: Format[Subscription] = Format(Subscription)


@dataclass(frozen=True)
class PlanRecord:
    plan: Plan

    @cached_property
    def body(self) -> str:
        return PLAN.dump(self.plan)

    @cached_property
    def id(self) -> str:
        return sha256(self.body.encode()).hexdigest()[:32]
