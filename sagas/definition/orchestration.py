"""A saga as defined: its steps in order, and where each handler's arguments come from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, Unpack, overload

from pydantic import BaseModel

from sagas.core.errors import DefinitionError
from sagas.core.plan import Plan
from sagas.core.state import State
from sagas.definition.blueprint import Blueprint, Placed, reserved_names
from sagas.definition.names import checked_name, importing_module, suggestion
from sagas.definition.options import StepOptions
from sagas.definition.steps import P, R, Step, StepDecorator

AnyStep = TypeVar("AnyStep", bound=Step[..., Any])


class Orchestration(Blueprint):
    def __init__(
        self, name: str, input: type[BaseModel], key: str | tuple[str, ...], publish: Sequence[str]
    ) -> None:
        super().__init__(name, input, key, publish)
        self._order: dict[str, int] = {}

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

    def plan(self) -> Plan:
        steps = tuple(self.steps[name].plan(name) for name in self._order)
        return Plan(self.name, steps, self._policies(), self._published())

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

        def check(label: str, part: Placed) -> None:
            # A retired step runs on plans that are no longer in the code, so it is bound late.
            if not retired:
                self._check_parameters(label, part, self._order.get(name, len(self._order)))

        operations = filter(None, (step, step.compensation))
        taken = {p for each in operations for h in Placed(each).handlers() for p in h.parameters}
        for parameter in bind.keys() - taken:
            raise DefinitionError(
                f"{self.name}.{name}: bind names {parameter!r}, which is not one of its "
                f"parameters. {suggestion(parameter, taken)}"
            )
        self._keep(step, name, bind, check)
        if not retired:
            self._order[name] = len(self._order)

    def _check_hook(self, name: str, hook: Placed, state: State) -> None:
        self._check_parameters(name, hook, len(self._order), all_done=state is State.COMPLETED)

    def _check_parameters(
        self, label: str, placed: Placed, earlier: int, all_done: bool = True
    ) -> None:
        reserved = reserved_names(label)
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
