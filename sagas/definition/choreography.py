"""A flow as this process knows it: the events that all agree on, and its own subscribers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Unpack

from pydantic import BaseModel

from sagas.core.errors import DefinitionError, InvalidInput
from sagas.core.events import Answer, Outcome
from sagas.core.plan import (
    COMPENSATE,
    VOID,
    FlowPlan,
    Plan,
    StepPlan,
    Subscription,
    action_of,
    step_of,
)
from sagas.core.state import State
from sagas.definition.annotations import check_annotations
from sagas.definition.blueprint import Blueprint, Placed
from sagas.definition.codec import ValueSettings
from sagas.definition.durations import Duration, seconds
from sagas.definition.fields import Fields, is_model
from sagas.definition.handlers import alternatives
from sagas.definition.names import checked_name, suggestion
from sagas.definition.options import SubscriberOptions
from sagas.definition.secrets import Keyring
from sagas.definition.steps import P, R, Step, StepDecorator

REASON = "reason"  # the one field of a failure event that does not come from the first event


@cache
def event_fields(model: type[BaseModel]) -> Fields:
    fields = Fields(model, f"the event {getattr(model, '__name__', 'of a flow')}")
    checked_name("event", fields.name)
    return fields


def emission(event: Fields, value: object, storage: ValueSettings, as_json: bool = False) -> Answer:
    stored = event.codec.encode(event.codec.validate(value, storage, as_json), storage)
    return Answer(Outcome.DONE, value=stored, emits=event.name)


class Subscriber(Step[P, R]):
    """A step that an event sets off, and whose result is the next event."""

    role = "subscriber"

    def __init__(
        self, function: Callable[P, R], on: type[BaseModel], options: Mapping[str, Any]
    ) -> None:
        super().__init__(function, options)
        self.on = event_fields(on)
        self.failure = event_fields(options["failure"]) if "failure" in options else None
        kinds = alternatives(self.handler.result_type())
        self._may_emit_nothing = Any in kinds or type(None) in kinds
        self.events: dict[str, Fields] = {}
        for kind in kinds:
            if is_model(kind) and not (self.failure and kind is self.failure.model):
                self.events[kind.__name__] = event_fields(kind)
            elif not is_model(kind) and kind not in (Any, type(None)):
                raise DefinitionError(f"{self.name} must return events or None, not {kind!r}")

    def plan(self, name: str) -> StepPlan:
        failure = self.failure.name if self.failure else ""
        return replace(super().plan(name), on=self.on.name, emits=(*self.events,), failure=failure)

    def fallback(self, *_: Any, **__: Any) -> Any:
        raise DefinitionError(
            f"{self.name} is a subscriber, which takes no fallback: in a flow, events say what "
            "comes next, so return one that another subscriber takes"
        )

    def done(self, value: object, storage: ValueSettings, as_json: bool = False) -> Answer:
        if self.failure and isinstance(value, self.failure.model):
            return Answer(Outcome.REJECTED, self.failure.name)
        if value is None and self._may_emit_nothing:
            return Answer(Outcome.DONE, value="null")
        name = type(value).__name__
        if isinstance(value, Mapping):  # {"EventName": {...}} or, where there is one, its fields
            if len(value) == 1 and value.keys() <= self.events.keys():
                [(name, value)] = value.items()
            elif len(self.events) == 1:
                [name] = self.events
        if name not in self.events:
            expected = " or ".join(self.events) or "None"
            raise InvalidInput(f"{self.name} is annotated to return {expected}, not a {name}")
        return emission(self.events[name], value, storage, as_json)

    def restore(
        self, stored: str, emits: str, keyring: Keyring, seen: list[Any] | None = None
    ) -> Any:
        if self.failure and emits == self.failure.name:
            return self.failure.model.model_construct()
        if emits and emits not in self.events:
            raise InvalidInput(f"{self.name} is not annotated to return {emits}")
        return self.events[emits].codec.decode(stored, keyring, seen) if emits else None


class Choreography(Blueprint):
    def __init__(
        self,
        name: str,
        events: Sequence[type[BaseModel]],
        key: str | tuple[str, ...],
        deadline: Duration,
        publish: Sequence[str],
        labels: Sequence[str],
        fair_by: str | None,
    ) -> None:
        starts, completes, fails = map(event_fields, events)
        super().__init__(name, starts.model, key, publish, labels, fair_by)
        if len({starts.name, completes.name, fails.name}) < 3:
            raise DefinitionError(f"{name}: starts, completes and fails must be three events")
        self.terms = FlowPlan(
            starts.name, completes.name, fails.name, seconds("deadline", deadline, least=0.01)
        )
        self._check_failure_event(fails)
        self._published()
        self._retired: set[str] = set()

    def subscribe(
        self, event: type[BaseModel], /, **options: Unpack[SubscriberOptions]
    ) -> StepDecorator:
        """Runs a handler once for each such event. It returns the next event, or None."""

        def declare(function: Callable[P, R]) -> Step[P, R]:
            step = Subscriber(function, event, options)
            if checked_name("step", step.name) in self.steps:
                raise DefinitionError(
                    f"{self.name} already has a subscriber {step.name!r}; give another name="
                )
            for name in step.events.keys() & {self.terms.starts, self.terms.fails}:
                raise DefinitionError(
                    f"{step.name} cannot return {name}, which only the flow emits"
                )
            if step.failure:
                self._check_failure_event(step.failure)
            self._keep(step, step.name, {}, partial(self._check, event=step.on, step=step))
            return step

        return declare

    def retire(self, subscriber: Step[P, R]) -> Step[P, R]:
        """Keeps a subscriber's handlers for runs in flight. New runs do not have it."""
        self._check_open()
        self._retired.add(self.name_of(subscriber))
        return subscriber

    def plan(self) -> Plan:
        return Plan(self.name, (), self._policies(), self.publish, self.terms)

    def subscriptions(self, policies: Plan) -> list[Subscription]:
        """`policies` is this flow's plan, once its queues are known."""
        found = []
        for name in self.operations:
            if name == action_of(name) and name not in self._retired:
                step = self.steps[name].plan(name) if name in self.steps else None
                own = policies.policies.keys() & {name, name + COMPENSATE, name + VOID}
                found.append(Subscription(name, step, {n: policies.policy(n) for n in sorted(own)}))
        return found

    def trigger(self, operation: str) -> Fields | None:
        step = self.steps.get(step_of(operation))
        return step.on if isinstance(step, Subscriber) else None

    def _check_hook(self, name: str, hook: Placed, state: State) -> None:
        self._check(name, hook, self.input)

    def _check(
        self, label: str, placed: Placed, event: Fields, step: Step[..., Any] | None = None
    ) -> None:
        for lookup, handler in enumerate(placed.handlers()):
            known = [*self.reserved_names(label, bool(lookup)), *event.fields, *self.input.fields]
            for parameter in handler.parameters:
                if parameter not in known:
                    events = " or ".join(dict.fromkeys((event.name, self.input.name)))
                    raise DefinitionError(
                        f"{self.name}.{label}: {handler.name} names {parameter!r}, which is not a "
                        f"field of {events}. {suggestion(parameter, known)}"
                    )

        def type_of(source: str) -> Any:
            if step and source == "result" and label.endswith(COMPENSATE):
                return step.result_type
            return (event if source in event.fields else self.input).annotation(source)

        check_annotations(f"{self.name}.{label}", placed, type_of)

    def _check_failure_event(self, event: Fields) -> None:
        for name in event.fields - self.input.fields - {REASON}:
            raise DefinitionError(
                f"{event.name}.{name} would have no value: a failure event holds only {REASON} "
                f"and fields of {self.input.name}"
            )
