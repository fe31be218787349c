"""What sagas and flows have in common as definitions: an input, steps and `on` handlers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Unpack

from msgspec import structs
from pydantic import BaseModel

from sagas.core import keys
from sagas.core.errors import DefinitionError, InvalidInput
from sagas.core.events import Answer, Outcome
from sagas.core.plan import (
    COMPENSATE,
    HOOK,
    VOID,
    Plan,
    Policy,
    handler_of,
    is_hook,
    is_void,
    names_of,
    renamed,
    step_of,
)
from sagas.core.state import RESTING, Shape, State
from sagas.definition.codec import ValueSettings
from sagas.definition.fallbacks import with_fallbacks
from sagas.definition.fields import Fields
from sagas.definition.handlers import Handler
from sagas.definition.inputs import InputModel, ValidInput
from sagas.definition.labels import Labels
from sagas.definition.marks import by_fallback, fallback_of, without_fallback
from sagas.definition.names import checked_name, importing_module, suggestion
from sagas.definition.options import HookOptions
from sagas.definition.secrets import Keyring
from sagas.definition.steps import F, Fallback, Operation, Step


@dataclass(frozen=True)
class Placed:
    """An operation in one saga. `bind` maps its parameters to the names that they stand for."""

    operation: Operation[..., Any]
    bind: Mapping[str, str] = field(default_factory=dict)
    each: Mapping[str, str] = field(default_factory=dict)  # parameters that take one item of a list

    def source(self, parameter: str) -> str:
        return self.each.get(parameter) or self.bind.get(parameter, parameter)

    def handlers(self) -> Iterator[Handler]:
        yield self.operation.handler
        if self.operation.reconciler:
            yield self.operation.reconciler


class Blueprint(ABC):
    def __init__(
        self,
        name: str,
        input: type[BaseModel],
        key: str | tuple[str, ...],
        publish: Sequence[str],
        labels: Sequence[str],
        fair_by: str | None,
    ) -> None:
        self.name = checked_name("saga", name)
        self.input = InputModel(name, input, key)
        self.labels = Labels(name, self.input, labels, fair_by)
        self.module = importing_module()
        self.steps: dict[str, Step[..., Any]] = {}  # retired ones too, and under their old names
        self.operations: dict[str, Placed] = {}
        self.aliases: dict[str, str] = {}  # each old name of a step, with today's
        self.publish = (publish,) if isinstance(publish, str) else tuple(publish)
        self._started = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @abstractmethod
    def plan(self) -> Plan: ...

    def accept(self, input: object, storage: ValueSettings, as_json: bool = False) -> ValidInput:
        valid = self.input.accept(input, storage, as_json)
        if labels := self.labels:
            valid.labels, valid.tenant = labels.of(valid.value), labels.tenant_of(valid.value)
        return valid

    def restore(
        self, name: str, stored: str, emits: str, keyring: Keyring, seen: list[Any] | None = None
    ) -> Any:
        """The result of a step, or of one of its items."""
        fallback, stored = fallback_of(stored)
        if fallback and fallback not in self.steps:
            raise InvalidInput(f"the fallback {fallback} is no longer defined; retire it instead")
        return self.steps[fallback or step_of(name)].restore(stored, emits, keyring, seen)

    def as_json(self, name: str, data: Any) -> Any:
        """The result of a step or of one of its items, as it is passed to another service."""
        step = self.steps.get(step_of(name))
        if step is None or data is None:
            return data
        if name == step_of(name) and self.operations[name].each:
            return [self.as_json(f"{name}[0]", each) for each in data]
        return step.as_json(data) if (own := without_fallback(data)) is data else own

    def trigger(self, operation: str) -> Fields | None:
        """In a flow, the event whose fields this operation may name."""
        return None

    def on(
        self,
        state: Literal["completed", "failed", "manual_intervention"] | State,
        **options: Unpack[HookOptions],
    ) -> Callable[[F], F]:
        """Runs a handler at least once, each time a run gets to this state."""
        if state not in RESTING:
            raise DefinitionError(
                f"{self.name}.on({state!r}): that state takes no handler. "
                + suggestion(str(state), RESTING)
            )

        def declare(function: F) -> F:
            self._check_open()
            hook = Placed(Operation(function, "hook", options))
            name = f"{HOOK}{state}.{checked_name('handler', hook.operation.handler.name)}"
            if name in self.operations:
                raise DefinitionError(f"{self.name} already has a handler {name}")
            self._check_hook(name, hook, State(state))
            self.operations[name] = hook
            return function

        return declare

    @property
    def holds_secrets(self) -> bool:
        codecs = [self.input.codec, *(step.codec for step in self.steps.values())]
        return any(codec.holds_secrets for codec in codecs)

    def done(
        self, operation: str, value: object, storage: ValueSettings, as_json: bool = False
    ) -> Answer:
        if isinstance(value, Shape):
            return Answer(Outcome.DONE, value="null", shape=value)
        # Nothing can name the result of a compensation or a hook, so none is kept.
        step = self.steps.get(handler_of(operation))
        if step is None:
            return Answer(Outcome.DONE, value="null")
        answer = step.done(value, storage, as_json)
        if isinstance(step, Fallback) and answer.value:
            return structs.replace(answer, value=by_fallback(handler_of(operation), answer.value))
        return answer

    def reserved_names(self, operation: str, lookup: bool = False) -> dict[str, str]:
        """The parameters that name neither a field nor a step, each with what it is."""
        step = self.steps.get(name := handler_of(operation))
        always = {"ctx": "the context"}
        unless_taken = {}
        if name.endswith(COMPENSATE):
            always["result"] = "the result to undo"
        if name.endswith(COMPENSATE) or is_hook(name) or isinstance(step, Fallback):
            unless_taken["failure"] = "the failure"
        if is_void(name) or (step and lookup):
            unless_taken["data"] = "the data of its Accepted"
        event = self.trigger(operation)
        taken = (self.input.fields, self.steps, event.fields if event else ())
        return always | {
            name: what
            for name, what in unless_taken.items()
            if not any(name in each for each in taken)
        }

    def freeze(self) -> None:
        self._started = True

    def name_of(self, operation: str | Operation[..., Any]) -> str:
        if isinstance(operation, str):
            return operation
        names = [
            name for name, each in self.named().items() if each.operation.stands_for(operation)
        ]
        if len(names) != 1:
            raise DefinitionError(
                f"{operation!r} is in {self.name} {len(names)} times; give its name instead"
            )
        return names[0]

    def named(self) -> dict[str, Placed]:
        """The operations, without their old names."""
        return {n: each for n, each in self.operations.items() if step_of(n) not in self.aliases}

    def current_name(self, operation: str) -> str:
        return renamed(operation, self.aliases)

    def known_name(self, operation: str, plan: Plan) -> str:
        """A name that this code has for a run's operation. The run may be of newer code."""
        step = step_of(operation)
        if step in self.steps or not plan.aliases:
            return operation
        known = (name for name in names_of(step, plan.aliases) if name in self.steps)
        return renamed(operation, {step: next(known, step)})

    def _policies(self) -> dict[str, Policy]:
        return {
            name: replace(each.operation.effective_policy, tasks=self._tasks_sharing(name))
            for name, each in self.operations.items()
        }

    def _tasks_sharing(self, operation: str) -> tuple[str, ...]:
        step = step_of(operation)
        names = [renamed(operation, {step: name}) for name in names_of(step, self.aliases)]
        return tuple(keys.task_name(self.name, name) for name in names) if len(names) > 1 else ()

    def _published(self) -> tuple[str, ...]:
        for name in self.publish:
            if name not in self.input.fields and name not in self.steps:
                raise DefinitionError(
                    f"{self.name} publishes {name!r}, which is neither an input field nor a step. "
                    + suggestion(name, [*self.input.fields, *self.steps])
                )
            is_field = name in self.input.fields
            steps = () if is_field else self.steps[name].alternatives()
            if any(each.returns_secrets for each in steps) or (
                is_field and self.input.is_secret(name)
            ):
                raise DefinitionError(f"{self.name} cannot publish {name!r}, which holds a secret")
        return self.publish

    def _keep(
        self,
        step: Step[..., Any],
        name: str,
        bind: Mapping[str, str],
        check: Callable[[str, Placed], None],
        each: Mapping[str, str] | None = None,
        old_names: Sequence[str] = (),
    ) -> None:
        """Also whatever is attached to the step later."""

        def place() -> None:
            self._check_not_started()
            named, parts = list(with_fallbacks((step, name, old_names), self.steps)), {}
            steps = {label: one for one, new, old in named for label in (new, *old)}
            for label, action in steps.items():
                own = {**bind, **action.bind}
                parts[label] = Placed(action, own, each or {})
                for suffix, part in (
                    (COMPENSATE, action.compensation),
                    (VOID, action.void_operation),
                ):
                    if part:
                        parts[label + suffix] = Placed(part, {**own, **part.bind}, each or {})
            before, self.steps = self.steps, self.steps | steps
            try:
                for label, placed in parts.items():
                    check(label, placed)
            except DefinitionError:
                self.steps = before
                raise
            self.operations |= parts
            self.aliases |= {label: new for _, new, old in named for label in old}

        place()
        step.watchers.append(place)

    @abstractmethod
    def _check_hook(self, name: str, hook: Placed, state: State) -> None: ...

    def _check_open(self) -> None:
        self._check_not_started()

    def _check_not_started(self) -> None:
        if self._started:
            raise DefinitionError(f"{self.name} cannot be changed after its first start")
