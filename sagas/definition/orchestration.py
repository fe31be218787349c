"""A saga as defined: its steps in order, and where each handler's arguments come from."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import GenericAlias
from typing import Any, TypeVar, Unpack, overload

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from sagas.core.errors import DefinitionError, InvalidInput
from sagas.core.plan import COMPENSATE, HOOK, PREPARE, Plan, StepPlan, step_of
from sagas.core.state import State
from sagas.definition import fallbacks
from sagas.definition.annotations import check_annotations
from sagas.definition.blueprint import Blueprint, Placed
from sagas.definition.celery_tasks import CeleryTask, is_task
from sagas.definition.codec import ValueSettings
from sagas.definition.durations import Duration, seconds
from sagas.definition.inputs import ValidInput
from sagas.definition.locknames import LockNames
from sagas.definition.names import checked_name, importing_module, suggestion
from sagas.definition.options import (
    EachOptions,
    EachStepOptions,
    PlaceOptions,
    SignalOptions,
    StepOptions,
    whole_number,
)
from sagas.definition.preparing import CONCURRENCY, MAX_CONCURRENCY, Preparation, too_many
from sagas.definition.secrets import Keyring
from sagas.definition.steps import (
    SHAPE_OPTIONS,
    Bind,
    EachStep,
    EachStepDecorator,
    Fallback,
    P,
    R,
    Step,
    StepDecorator,
    check_binds,
)
from sagas.definition.validators import Applied
from sagas.definition.waits import ChildStep, Signal

AnyStep = TypeVar("AnyStep", bound=Step[..., Any])


class Orchestration(Blueprint):
    def __init__(
        self,
        name: str,
        input: type[BaseModel],
        key: str | tuple[str, ...],
        publish: Sequence[str],
        locks: Sequence[str],
        deadline: Duration | None,
        labels: Sequence[str],
        fair_by: str | None,
    ) -> None:
        super().__init__(name, input, key, publish, labels, fair_by)
        self._deadline = None if deadline is None else seconds("deadline", deadline, least=0.01)
        self._retired_fallbacks: set[Step[..., Any]] = set()
        self._locks = LockNames(name, locks, self.input)
        self._plans: dict[str, StepPlan] = {}  # in order, without the retired ones
        self._shapes: dict[str, Mapping[str, Any]] = {}
        self._places: dict[str, int] = {}
        self._ancestors: dict[str, set[str]] = {}  # of the steps that have `needs`
        self._pivot: str | None = None  # the latest
        self._fanned_fields: set[str] = set()

    @overload
    def step(self, function: Callable[P, R], /) -> Step[P, R]: ...
    @overload
    def step(self, /, **options: Unpack[EachStepOptions]) -> EachStepDecorator: ...
    @overload
    def step(self, /, **options: Unpack[StepOptions]) -> StepDecorator: ...
    def step(self, function: Any = None, /, **options: Any) -> Any:
        """Declares a step and adds it after the ones so far."""
        if function is None:
            return lambda function: self.add(Step(function, options))
        return self.add(Step(function, options))

    @overload
    def add(
        self,
        step: Step[P, R],
        *,
        name: str | None = None,
        bind: Bind = None,
        **shape: Unpack[EachOptions],
    ) -> EachStep[P, R]: ...
    @overload
    def add(
        self,
        step: AnyStep,
        *,
        name: str | None = None,
        bind: Bind = None,
        **shape: Unpack[PlaceOptions],
    ) -> AnyStep: ...
    @overload
    def add(
        self,
        step: "Orchestration",
        *,
        name: str | None = None,
        bind: Bind = None,
        best_effort: bool = False,
        **shape: Unpack[EachOptions],
    ) -> EachStep[..., dict[str, Any]]: ...
    @overload
    def add(
        self,
        step: "Orchestration",
        *,
        name: str | None = None,
        bind: Bind = None,
        best_effort: bool = False,
        **shape: Unpack[PlaceOptions],
    ) -> ChildStep: ...
    @overload
    def add(self, step: CeleryTask, *, bind: Bind = None, **options: Any) -> Step[..., Any]: ...
    def add(self, step: Any, *, name: str | None = None, bind: Bind = None, **shape: Any) -> Any:
        """Adds a step made with `@sagas.step`, a Celery task or a child saga, after the others."""
        return self._place(step, name, bind or {}, shape, retired=False)

    def retire(
        self,
        step: AnyStep,
        *,
        name: str | None = None,
        bind: Bind = None,
        **shape: Any,
    ) -> AnyStep:
        """Keeps a step's handlers for runs in flight. New runs do not have it."""
        if isinstance(step, Fallback):
            self._check_open()
            self._retired_fallbacks.add(step)
        else:
            self._place(step, name, bind or {}, shape, retired=True)
        return step

    @overload
    def signal(self, name: str, kind: type[R], **options: Unpack[SignalOptions]) -> Signal[R]: ...
    @overload
    def signal(
        self, name: str, kind: object = ..., **options: Unpack[SignalOptions]
    ) -> Signal[Any]: ...
    def signal(self, name: str, kind: Any = Any, **options: Unpack[SignalOptions]) -> Signal[Any]:
        """Adds a step that waits for `run.send(name, value)`. Past `timeout` it is rejected."""
        shape: dict[str, Any] = dict(options)
        known = SignalOptions.__annotations__.keys()
        for option in shape.keys() - known:
            raise DefinitionError(f"unknown option {option!r}. {suggestion(option, known)}")
        timeout, best_effort = shape.pop("timeout", None), shape.pop("best_effort", False)
        signal = Signal[Any](checked_name("step", name), kind, timeout, best_effort)
        self._place(signal, name, {}, shape, retired=False)
        return signal

    def plan(self) -> Plan:
        policies = self._policies()
        for name, step in self.steps.items():
            if isinstance(step, ChildStep):
                policies[name + COMPENSATE] = policies[name]
        steps = tuple(
            replace(each, fallbacks=self._fallbacks_of(name)) for name, each in self._plans.items()
        )
        plan = Plan(
            self.name,
            steps,
            policies,
            self._published(),
            aliases=dict(self.aliases),
            deadline=self._deadline,
        )
        named = {
            placed.source(parameter)
            for name, placed in self.operations.items()
            if not name.startswith(f"{HOOK}{State.MANUAL_INTERVENTION}.")
            for handler in placed.handlers()
            for parameter in handler.parameters
        }
        # An unknown outcome of one that may finish the run must not pass for "go on".
        named |= {name for name in self._plans if self._may_finish(name)}
        return plan.with_results_read({*named, *map(self.current_name, self.publish)})

    def accept(self, input: object, storage: ValueSettings, as_json: bool = False) -> ValidInput:
        valid = super().accept(input, storage, as_json)
        for name in self._fanned_fields:
            if refusal := too_many(name, getattr(valid.value, name)):
                raise InvalidInput(refusal)
        return replace(valid, locks=self._locks.of(valid.value)) if self._locks else valid

    def restore(
        self, name: str, stored: str, emits: str, keyring: Keyring, seen: list[Any] | None = None
    ) -> Any:
        """A step or item that was skipped or did not succeed is stored as null."""
        if stored == "null":
            return None
        if name == step_of(name) and "each" in self._shapes.get(name, ()):
            items = (to_json(each).decode() for each in from_json(stored))
            return [self.restore(f"{name}[0]", each, emits, keyring, seen) for each in items]
        return super().restore(name, stored, emits, keyring, seen)

    def family(self) -> list["Orchestration"]:
        """This saga and all below it."""
        steps = (step for name, step in self.steps.items() if name not in self.aliases)
        below = (step.saga for step in steps if isinstance(step, ChildStep))
        children = (each for each in below if isinstance(each, Orchestration))
        return [self, *(each for child in children for each in child.family())]

    def _place(
        self,
        step: Any,
        name: str | None,
        bind: Mapping[str, str],
        shape: Mapping[str, Any],
        retired: bool,
    ) -> Step[..., Any]:
        self._check_open()
        shape = {option: value for option, value in shape.items() if value is not None}
        if isinstance(step, Orchestration):
            offered = [*bind, *shape.get("each", ()), *self.input.fields, *self._plans]
            offered += self.aliases  # so that an optional field does not lose its value unnoticed
            sources = {**bind, **shape.get("each", {})}
            step = self._child(step, offered, shape.pop("best_effort", False), sources)
        if is_task(step):
            own = {option: shape.pop(option) for option in shape.keys() - SHAPE_OPTIONS}
            step = Step(step, own | ({} if name is None else {"name": name}))
        if isinstance(step, Fallback):
            raise DefinitionError(f"{step.name} is a fallback, and is added with its step")
        if not isinstance(step, Step):
            raise DefinitionError(f"{step!r} is not a step; decorate it with @sagas.step")
        name = checked_name("step", step.name if name is None else name)
        if retired and self.steps.get(name) is step and name == next(reversed(self._plans), None):
            del self._plans[name], self._places[name]  # @saga.retire on top of @saga.step
            return step
        if name in self.aliases:
            raise DefinitionError(
                f"{self.name} cannot have a step {name!r}, since {self.aliases[name]} has "
                f"was={name!r}: older runs would not know which of the two is theirs"
            )
        if name in self.steps:
            raise DefinitionError(
                f"{self.name} already has a step {name!r}; give this one another name=, or, to "
                "retire it, declare it with @sagas.step"
            )
        shape = {option: value for option, value in step.shape.items() if value is not None} | shape
        try:
            plan = self._step_plan(step, name, bind, shape)
            old_names = self._old_names(name, shape.get("was", ()))
            queue = "" if step.policy.remote else step.policy.queue
            preparation = Preparation(name, shape, queue) if plan.prepared else None
        except DefinitionError as error:
            raise DefinitionError(f"{self.name}.{name}: {error}") from None
        place = len(self._plans)

        def check(label: str, part: Placed) -> None:
            # A retired step runs on plans that are no longer in the code, so it is bound late.
            if not retired:
                undone = self.steps[step_of(label)] if label.endswith(COMPENSATE) else None
                self._check_parameters(label, part, place, self._ancestors.get(name), undone=undone)

        if preparation:
            check(name, Placed(preparation, bind))
        # Stored runs are never rewritten, so the step also stays under each old name.
        self._keep(step, name, bind, check, shape.get("each"), old_names)
        for each in (name, *old_names):
            if preparation:
                self.operations[each + PREPARE] = Placed(preparation, bind)
            self._shapes[each] = shape
        if not retired:
            self._plans[name], self._places[name] = plan, place
            self._pivot = name if step.pivot else self._pivot
            self._fanned_fields |= self.input.fields & set(shape.get("each", {}).values())
        return step

    def _fallbacks_of(self, name: str) -> tuple[str, ...]:
        step, *others = self.steps[name].alternatives()
        active = (each for each in others if each not in self._retired_fallbacks)
        return tuple(fallbacks.name_of(step, name, each.name) for each in active)

    def _may_be_skipped(self, name: str) -> bool:
        """By the `Finish` of a step that it does not come before."""
        return any(
            other != name
            and name not in self._ancestors.get(other, list(self._plans)[: self._places[other]])
            for other in self._plans
            if self._may_finish(other)
        )

    def _may_finish(self, name: str) -> bool:
        return any(each.may_finish for each in self.steps[name].alternatives())

    def _old_names(self, name: str, was: object) -> list[str]:
        listed = was if isinstance(was, list | tuple) else [was]
        names = list(dict.fromkeys(checked_name("step", each) for each in listed))
        for old in names:
            if old in self.aliases:
                raise DefinitionError(
                    f"was={old!r}, and so was {self.aliases[old]}; only one can be"
                )
            if old == name or old in self.steps:
                raise DefinitionError(
                    f"was={old!r}, which is still a step: older runs would not know which of the "
                    "two is theirs"
                )
        return names

    def _child(
        self,
        saga: "Orchestration",
        offered: Collection[str],
        best_effort: bool,
        sources: Mapping[str, str],
    ) -> ChildStep:
        if self in saga.family():
            raise DefinitionError(f"{self.name} cannot be its own child")
        if self._locks and any(each._locks for each in saga.family()):
            raise DefinitionError(
                f"{self.name} and its child {saga.name} both take locks, which could deadlock; "
                f"let {self.name} take them all"
            )
        return ChildStep(
            saga, offered, best_effort, lambda field: self._applied(sources.get(field, field))
        )

    def _applied(self, source: str) -> Applied:
        if source in self.input.fields:
            return self.input.applied(source)
        codecs = self.steps[source].codecs if source in self.steps else []
        return Applied.by(codec.form for codec in codecs)

    def _step_plan(
        self, step: Step[..., Any], name: str, bind: Mapping[str, str], shape: Mapping[str, Any]
    ) -> StepPlan:
        for option in shape.keys() - SHAPE_OPTIONS:
            raise DefinitionError(f"unknown option {option!r}. {suggestion(option, SHAPE_OPTIONS)}")
        each = shape.get("each", {})
        if "each" in shape and not (
            isinstance(each, Mapping) and each and all(isinstance(n, str) for n in each.values())
        ):
            raise DefinitionError(
                "each maps a parameter to a list's name: each={'guest': 'guests'}"
            )
        if "concurrency" in shape and not each:
            raise DefinitionError("concurrency goes with each=; across runs, see max_in_flight")
        if each and (step.pivot or isinstance(step, Signal)):
            raise DefinitionError("a pivot or a signal cannot have each=")
        parts = ((e, e.compensation, e.void_operation) for e in step.alternatives())
        operations = (each for own in parts for each in own if each)
        taken = {p for op in operations for h in Placed(op).handlers() for p in h.parameters}
        check_binds("bind", bind, taken)
        check_binds("each", each, taken)
        concurrency = whole_number(
            "concurrency", shape.get("concurrency", CONCURRENCY), MAX_CONCURRENCY
        )
        return replace(
            step.plan(name),
            needs=self._needs(step, name, shape["needs"]) if "needs" in shape else None,
            prepared=bool(shape.keys() & {"when", "each", "delay"}),
            concurrency=concurrency if each else 0,
        )

    def _needs(self, step: Step[..., Any], name: str, listed: Any) -> tuple[str, ...]:
        listed = listed if isinstance(listed, list | tuple) else [listed]
        needs = tuple(dict.fromkeys(map(self.name_of, listed)))
        ancestors = set(needs)
        for need in needs:
            if need not in self._plans:
                raise DefinitionError(
                    f"needs {need!r}, which is not an earlier step; a later one could make a "
                    f"cycle. {suggestion(need, self._plans)}"
                )
            ancestors |= self._ancestors.get(need, set(list(self._plans)[: self._places[need]]))
        if step.pivot and (missing := self._plans.keys() - ancestors):
            raise DefinitionError(f"a pivot needs every earlier step, also {min(missing)!r}")
        if self._pivot and self._pivot not in ancestors:
            raise DefinitionError(f"a step after the pivot {self._pivot!r} must need it")
        self._ancestors[name] = ancestors
        return needs

    def _check_hook(self, name: str, hook: Placed, state: State) -> None:
        self._check_parameters(name, hook, len(self._plans), None, state is State.COMPLETED)

    def _check_parameters(
        self,
        label: str,
        placed: Placed,
        place: int,
        ancestors: set[str] | None,
        all_done: bool = True,
        undone: Step[..., Any] | None = None,
    ) -> None:
        for lookup, handler in enumerate(placed.handlers()):
            reserved = self.reserved_names(label, bool(lookup))
            for parameter in handler.parameters:
                source = placed.source(parameter)
                where = f"{self.name}.{label}: {handler.name} names {source!r}"
                is_result = self._places.get(source, place) < place
                matches = [reserved[source]] if source in reserved else []
                matches += ["an input field"] if source in self.input.fields else []
                matches += ["an earlier step"] if is_result else []
                if not matches and source in self.aliases:
                    raise DefinitionError(f"{where}, which is now called {self.aliases[source]!r}")
                if not matches and source == parameter and handler.is_optional(parameter):
                    continue
                if not matches:
                    known = [*reserved, *self.input.fields, *list(self._plans)[:place]]
                    raise DefinitionError(
                        f"{where}, which is neither an input field nor an earlier step. "
                        + suggestion(source, known)
                    )
                if len(matches) > 1:
                    raise DefinitionError(f"{where}, which is {' and '.join(matches)}; rename one")
                if is_result and ancestors is not None and source not in ancestors:
                    raise DefinitionError(f"{where}, which may not have run yet; add it to needs=")
                if (
                    is_result
                    and parameter not in placed.each
                    and not handler.accepts_none(parameter)
                ):
                    if (
                        self.steps[source].best_effort
                        or "when" in self._shapes[source]
                        or not all_done
                        or (label.startswith(HOOK) and self._may_be_skipped(source))
                    ):
                        raise DefinitionError(
                            f"{where}, a result that may be missing; annotate it to accept None"
                        )
        sources = {placed.source(name) for each in placed.handlers() for name in each.parameters}
        counts = (
            len(list(self.steps[each].alternatives())) for each in sources & self._places.keys()
        )
        for alternative in range(max(counts, default=1)):
            where = f"{self.name}.{label}" + ", after a fallback" * (alternative > 0)
            check_annotations(where, placed, partial(self._type_of, undone, alternative))

    def _type_of(self, undone: Step[..., Any] | None, alternative: int, source: str) -> Any:
        if undone and source == "result":
            return undone.result_type
        if source in self.input.fields:
            return self.input.annotation(source)
        if source not in self._places:
            return Any
        kind = list(self.steps[source].alternatives())[: alternative + 1][-1].result_type
        return GenericAlias(list, kind) if "each" in self._shapes[source] else kind

    def _check_open(self) -> None:
        self._check_not_started()
        if importing_module() != self.module:
            raise DefinitionError(
                f"{self.name} can be changed only in the module that created it, {self.module}: "
                "import order must not change a saga. Declare the step with @sagas.step and add "
                "it there"
            )
