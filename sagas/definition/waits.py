"""Steps that have no handler of the user's: a signal, and a child saga."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from sagas.core.cached import cached_property
from sagas.core.errors import DefinitionError, InvalidInput
from sagas.core.plan import StepPlan
from sagas.definition.blueprint import Blueprint
from sagas.definition.codec import Codec
from sagas.definition.durations import Duration, seconds
from sagas.definition.handlers import taking
from sagas.definition.inputs import Assembler
from sagas.definition.outcomes import Rejected
from sagas.definition.secrets import Keyring
from sagas.definition.steps import Step
from sagas.definition.validators import Applied

R = TypeVar("R")


class Signal(Step[[], R]):
    is_task = is_users = False

    def __init__(self, name: str, kind: Any, timeout: Duration | None, best_effort: bool) -> None:
        super().__init__(taking((), _never, name, kind), {"best_effort": best_effort})
        self._timeout = None if timeout is None else seconds("timeout", timeout, least=0.01)

    def plan(self, name: str) -> StepPlan:
        return replace(super().plan(name), signal=True, signal_timeout=self._timeout)


@dataclass(frozen=True)
class Spawn:
    """What a child step's handler returns. Its run is created in the commit that records that."""

    saga: Blueprint
    input: BaseModel
    results_are_read: bool = False  # by the parent


class ChildStep(Step[..., dict[str, Any]]):
    """Its result is the child's results by step."""

    is_users = False

    def __init__(
        self,
        saga: Blueprint,
        offered: Collection[str],
        best_effort: bool,
        applied: Callable[[str], Applied],
    ) -> None:
        """`applied` tells what the value for each of the child's fields has been through."""
        self.saga, self._applied = saga, applied
        function = taking(saga.input.wanted(offered), self._spawn, saga.name)
        super().__init__(function, {"atomic": True, "best_effort": best_effort})
        self.result_type = dict[str, Any]

    @property
    def codecs(self) -> list[Codec]:
        return [codec for step in self.saga.steps.values() for codec in step.codecs]

    def _spawn(self, values: dict[str, Any]) -> Spawn | Rejected:
        try:
            return Spawn(self.saga, self._assembler(values))
        except InvalidInput as error:
            return Rejected(error)

    @cached_property
    def _assembler(self) -> Assembler:
        names = self.handler.parameters
        return Assembler(self.saga.input, {name: self._applied(name) for name in names})

    def plan(self, name: str) -> StepPlan:
        return replace(super().plan(name), child=True)

    def restore(
        self, stored: str, emits: str, keyring: Keyring, seen: list[Any] | None = None
    ) -> Any:
        saga = self.saga
        return {
            saga.current_name(name): saga.restore(name, to_json(value).decode(), "", keyring, seen)
            for name, value in from_json(stored).items()
            if name in saga.steps
        }

    def as_json(self, data: Any) -> Any:
        """With the child's steps under today's names."""
        saga = self.saga
        return {saga.current_name(name): saga.as_json(name, value) for name, value in data.items()}

    def _attach(self, slot: str, kind: str, part: object) -> None:
        if kind == "fallback":
            return super()._attach(slot, kind, part)
        raise DefinitionError(f"{self.name} is a saga, whose own compensations undo it")


def _never(_: object) -> None:
    raise DefinitionError("a signal has no handler to call; see run.send")
