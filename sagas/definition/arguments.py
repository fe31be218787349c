"""Finds in a run what a handler names: as values for a call, or as JSON for a command."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from sagas.core import keys
from sagas.core.cached import cached_property
from sagas.core.errors import InvalidInput
from sagas.core.plan import COMPENSATE, action_of, handler_of, step_of
from sagas.core.state import Attempt, Claim, Operation, Phase, RunState
from sagas.definition.blueprint import Blueprint
from sagas.definition.choreography import REASON
from sagas.definition.context import Context, Event
from sagas.definition.fields import Fields
from sagas.definition.secrets import Keyring
from sagas.definition.steps import Step


@dataclass(frozen=True)
class _Field:
    model: Fields
    data: dict[str, Any]
    name: str

    def value(self, keyring: Keyring, seen: list[Any]) -> Any:
        return self.model.field(self.data, self.name, keyring, seen)

    def json(self) -> Any:
        return self.model.stored(self.data, self.name)


@dataclass(frozen=True)
class _Result:
    step: Step[..., Any]
    stored: str
    emits: str

    def value(self, keyring: Keyring, seen: list[Any]) -> Any:
        return self.step.restore(self.stored, self.emits, keyring, seen)

    def json(self) -> Any:
        return from_json(self.stored)


class Arguments:
    def __init__(
        self, saga: Blueprint, run: RunState, input: str, operation: str, lookup: bool
    ) -> None:
        self._saga, self._run, self._stored_input, self._name = saga, run, input, operation
        placed = saga.operations[handler_of(operation)]
        handler = placed.operation.reconciler if lookup else placed.operation.handler
        assert handler, "a worker takes only lookups whose reconciler it has"
        self.operation, self.handler = placed.operation, handler
        sources = {each: placed.bind.get(each, each) for each in handler.parameters}
        self.contexts = [each for each, source in sources.items() if source == "ctx"]
        self._found = {
            each: self._find(each, source) for each, source in sources.items() if source != "ctx"
        }

    def values(self, keyring: Keyring, seen: list[Any]) -> dict[str, Any]:
        """Adds each secret that it opens to `seen`."""
        return {name: each and each.value(keyring, seen) for name, each in self._found.items()}

    def json(self) -> dict[str, Any]:
        return {name: each and each.json() for name, each in self._found.items()}

    @cached_property
    def _input(self) -> dict[str, Any]:
        return dict(from_json(self._stored_input))

    def _find(self, parameter: str, source: str) -> _Field | _Result | None:
        saga, undoes = self._saga, source == "result" and self._name.endswith(COMPENSATE)
        if not undoes and (event := saga.trigger(self._name)) and source in event.fields:
            return _Field(event, self._event_data, source)
        if not undoes and source in saga.input.fields:
            return _Field(saga.input, self._input, source)
        name = action_of(self._name) if undoes else source
        operation = self._run.operations.get(name)
        if operation and operation.phase is Phase.DONE and operation.result is not None:
            if step_of(name) not in saga.steps:
                raise InvalidInput(f"the step {name} is no longer defined; retire it instead")
            return _Result(saga.steps[step_of(name)], operation.result, operation.emits)
        if self.handler.accepts_none(parameter):
            return None
        raise InvalidInput(f"{self.handler.name} names {source!r}, which this run does not have")

    @cached_property
    def _event_data(self) -> dict[str, Any]:
        run = self._run
        index = run.operations[action_of(self._name)].event
        if not index:
            return self._input
        event = run.progress.events[index]
        source = run.operations.get(event.source)
        if source and source.emits == event.name and source.result:
            return dict(from_json(source.result))
        ends_it = run.plan.flow and event.name == run.plan.flow.fails
        return self._input | {
            REASON: source.reason if source and not ends_it else str(run.progress.failure)
        }


def context_of(run: RunState, name: str, claim: Claim) -> Context:
    lookup, action = not isinstance(claim, Attempt), run.operations[action_of(name)]
    return Context(
        run_id=run.id,
        step=action_of(name) if run.plan.action(action.name) else step_of(name),
        attempt=len(run.operations[name].attempts) if lookup else claim.number,
        command_key=keys.command_key(run.id, name, claim.number, lookup),
        idempotency_key=keys.idempotency_key(run.id, name, claim.key),
        action_key=keys.idempotency_key(run.id, action.name, action.key),
        deadline=datetime.fromtimestamp(claim.deadline, UTC),
        event=None if action.event is None else event_of(run, action.event),
    )


def event_of(run: RunState, index: int) -> Event:
    event = run.progress.events[index]
    source: Operation | None = run.operations.get(event.source)
    cause = source.event if source else None
    if index and run.plan.flow and event.name == run.plan.flow.fails:
        own = (
            n for n, each in enumerate(run.progress.events[:index]) if each.source == event.source
        )
        cause = max(own, default=cause) if source else None
    causation_id = None if cause is None else keys.event_id(run.id, cause)
    return Event(event.name, keys.event_id(run.id, index), causation_id)
