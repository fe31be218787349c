"""A saga as defined: its steps in order, and where each handler's arguments come from."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, Unpack, overload

from pydantic import BaseModel

from sagas.core.errors import DefinitionError
from sagas.core.plan import COMPENSATE, HOOK, Plan, StepPlan
from sagas.core.state import RESTING, State
from sagas.definition.handlers import Handler
from sagas.definition.inputs import InputModel
from sagas.definition.names import checked_name, importing_module, suggestion
from sagas.definition.options import HookOptions, StepOptions
from sagas.definition.secrets import MARKER
from sagas.definition.steps import F, Operation, P, R, Step, StepDecorator

AnyStep = TypeVar("AnyStep", bound=Step[..., Any])


@dataclass(frozen=True)
class Placed:
    """An operation in one saga. `bind` maps its parameters to the names that they stand for."""

    operation: Operation[..., Any]
    bind: Mapping[str, str] = field(default_factory=dict)

    def handlers(self) -> Iterator[Handler]:
        yield self.operation.handler
        if self.operation.reconciler:
            yield self.operation.reconciler


class Blueprint:
    def __init__(self, name: str, *, input: type[BaseModel], key: str | tuple[str, ...]) -> None:
        self.name = checked_name("saga", name)
        self.input = InputModel(name, input, key)
        self.module = importing_module()
        self.steps: dict[str, Step[..., Any]] = {}  # retired ones too
        self.operations: dict[str, Placed] = {}
        self._order: dict[str, int] = {}
        self._started = False

    def __repr__(self) -> str:
        return f"<Saga {self.name}>"

    @overload
    def step(self, function: Callable[P, R], /) -> Step[P, R]: ...
    @overload
    def step(self, /, **options: Unpack[StepOptions]) -> StepDecorator: ...
    def step(self, function: Any = None, /, **options: Unpack[StepOptions]) -> Any:
        """Declares a step and adds it after the ones so far."""
        if function is None:
            return lambda function: self.add(Step(function, options))
        return self.add(Step(function, options))

    def add(
        self, step: AnyStep, *, name: str | None = None, bind: Mapping[str, str] | None = None
    ) -> AnyStep:
        """Adds a step made with `@sagas.step` after the ones so far."""
        self._place(step, name, bind or {}, retired=False)
        return step

    def retire(
        self, step: AnyStep, *, name: str | None = None, bind: Mapping[str, str] | None = None
    ) -> AnyStep:
        """Keeps a step's handlers for runs in flight. New runs do not have it."""
        self._place(step, name, bind or {}, retired=True)
        return step

    def on(
        self,
        state: Literal["completed", "failed", "manual_intervention"] | State,
        **options: Unpack[HookOptions],
    ) -> Callable[[F], F]:
        """Runs a handler at least once, each time a run gets to this state."""
        if state not in RESTING:
            raise DefinitionError(
                f"{self.name}.on({state!r}): no run rests there. {suggestion(str(state), RESTING)}"
            )

        def declare(function: F) -> F:
            self._check_open()
            hook = Placed(Operation(function, "hook", options))
            name = f"{HOOK}{state}.{checked_name('handler', hook.operation.handler.name)}"
            if name in self.operations:
                raise DefinitionError(f"{self.name} already has a handler {name}")
            self._check_parameters(name, hook, len(self._order), all_done=state == State.COMPLETED)
            self.operations[name] = hook
            return function

        return declare

    def plan(self) -> Plan:
        steps = tuple(
            StepPlan(name, self.steps[name].pivot, self.steps[name].best_effort)
            for name in self._order
        )
        policies = {name: each.operation.effective_policy for name, each in self.operations.items()}
        return Plan(self.name, steps, policies)

    @property
    def holds_secrets(self) -> bool:
        codecs = [self.input.codec, *(step.codec for step in self.steps.values())]
        return any(MARKER in repr(codec.schema) for codec in codecs)

    def freeze(self) -> None:
        self._started = True

    def name_of(self, operation: str | Operation[..., Any]) -> str:
        if isinstance(operation, str):
            return operation
        names = [name for name, each in self.operations.items() if each.operation is operation]
        if len(names) != 1:
            raise DefinitionError(
                f"{operation!r} is in {self.name} {len(names)} times; give its name instead"
            )
        return names[0]

    def _place(
        self, step: Step[..., Any], name: str | None, bind: Mapping[str, str], retired: bool
    ) -> None:
        self._check_open()
        if not isinstance(step, Step):
            raise DefinitionError(f"{step!r} is not a step; decorate it with @sagas.step")
        name = checked_name("step", step.name if name is None else name)
        if retired and self.steps.get(name) is step and name == next(reversed(self._order), None):
            del self._order[name]  # @saga.retire on top of @saga.step
            return
        if name in self.steps:
            raise DefinitionError(
                f"{self.name} already has a step {name!r}; give this one another name=, or, to "
                "retire it, declare it with @sagas.step"
            )

        def place() -> None:
            self._check_not_started()
            parts = {name: Placed(step, bind)}
            if step.compensation:
                parts[name + COMPENSATE] = Placed(step.compensation, bind)
            # A retired step runs on plans that are no longer in the code, so it is bound late.
            for label, part in {} if retired else parts.items():
                self._check_parameters(label, part, self._order.get(name, len(self._order)))
            self.operations |= parts

        operations = filter(None, (step, step.compensation))
        taken = {p for each in operations for h in Placed(each).handlers() for p in h.parameters}
        for parameter in bind.keys() - taken:
            raise DefinitionError(
                f"{self.name}.{name}: bind names {parameter!r}, which is not one of its "
                f"parameters. {suggestion(parameter, taken)}"
            )
        place()
        step.watchers.append(place)
        self.steps[name] = step
        if not retired:
            self._order[name] = len(self._order)

    def _check_parameters(
        self, label: str, placed: Placed, earlier: int, all_done: bool = True
    ) -> None:
        reserved = {"ctx": "the context"}
        if label.endswith(COMPENSATE):
            reserved["result"] = "the result to undo"
        for handler in placed.handlers():
            for parameter in handler.parameters:
                source = placed.bind.get(parameter, parameter)
                where = f"{self.name}.{label}: {handler.name} names {source!r}"
                is_result = self._order.get(source, earlier) < earlier
                matches = [reserved[source]] if source in reserved else []
                matches += ["an input field"] if source in self.input.fields else []
                matches += ["an earlier step"] if is_result else []
                if not matches:
                    known = [*reserved, *self.input.fields, *list(self._order)[:earlier]]
                    raise DefinitionError(
                        f"{where}, which is neither an input field nor an earlier step. "
                        + suggestion(source, known)
                    )
                if len(matches) > 1:
                    raise DefinitionError(f"{where}, which is {' and '.join(matches)}; rename one")
                may_be_missing = is_result and (self.steps[source].best_effort or not all_done)
                if may_be_missing and not handler.accepts_none(parameter):
                    raise DefinitionError(
                        f"{where}, a result that may be missing; annotate it to accept None"
                    )

    def _check_open(self) -> None:
        self._check_not_started()
        if importing_module() != self.module:
            raise DefinitionError(
                f"{self.name} can be changed only in the module that created it, {self.module}: "
                "import order must not change a plan. Declare the step with @sagas.step and add "
                "it there"
            )

    def _check_not_started(self) -> None:
        if self._started:
            raise DefinitionError(f"{self.name} cannot be changed after its first start")
