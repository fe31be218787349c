"""Steps and their operations, which belong to no saga until one adds them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any, ClassVar, Generic, ParamSpec, Protocol, TypeVar, Unpack, cast, overload

from sagas.core.errors import DefinitionError
from sagas.core.events import Answer, Outcome
from sagas.core.plan import Policy, StepPlan
from sagas.definition import options as checks
from sagas.definition.celery_tasks import is_task
from sagas.definition.codec import Codec, ValueSettings
from sagas.definition.handlers import Handler
from sagas.definition.names import checked_remote_name, importing_module, suggestion
from sagas.definition.options import (
    EachOptions,
    EachStepOptions,
    FallbackOptions,
    OperationOptions,
    Role,
    StepOptions,
)
from sagas.definition.outcomes import Again, Finish
from sagas.definition.providers import Meanings, Provider
from sagas.definition.secrets import Keyring

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
S = TypeVar("S")
F = TypeVar("F", bound=Callable[..., Any])

SHAPE_OPTIONS = frozenset(EachOptions.__annotations__)
Bind = Mapping[str, str] | None


class Operation(Generic[P, R_co]):
    """A handler with its options. Calling it calls the plain function."""

    is_task = True
    is_users = True  # its handler is the user's own
    returns_secrets = False

    def __init__(self, function: Callable[P, R_co], role: Role, options: Mapping[str, Any]) -> None:
        self.handler = Handler(function)
        update_wrapper(self, self.handler.body if self.handler.task else function, updated=())
        try:
            options = (
                {**task.options(role, options), **options}
                if (task := self.handler.task)
                else options
            )
            checks.check_names(role, options)
            self.provider: Provider | None = options.get("provider")
            self._lookup_lag, providers_own = 0.0, {}
            if self.provider:
                self._lookup_lag = self.provider.added_settle(options)
                providers_own = checks.exception_meanings(vars(self.provider))
                defaults = self.provider.options(role, options)
                if defaults.get("idempotent") and "idempotent" not in options:
                    self._check_has_the_key(options)
                options = {**defaults, **options}
            self.policy = checks.policy_from(role, options)
            self._check_outcomes(role)
            self.meanings = Meanings(
                checks.exception_meanings(options), self.provider, providers_own
            )
        except DefinitionError as error:
            raise DefinitionError(f"{self.handler.name}: {error}") from None
        self.bind: Mapping[
            str, str
        ] = {}  # of the own parameters of a compensation, void or fallback
        self.reconciler: Handler | None = None
        # Sagas that hold this operation check what is attached to it later.
        self.watchers: list[Callable[[], None]] = []
        self._function = function
        self._states_settle = "settle" in options
        self.module = importing_module()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.handler.name}>"

    @overload
    def reconcile(self, function: F, /) -> F: ...
    @overload
    def reconcile(self, /, *, remote: str = "") -> Callable[[F], F]: ...
    def reconcile(self, function: Any = None, /, *, remote: str = "") -> Any:
        """Declares how to ask the provider whether this operation took effect."""
        if function is None:
            return partial(self.reconcile, remote=remote)
        name = self.handler.name
        if bool(remote) != bool(self.policy.remote):
            need = (
                "must name its command with remote=" if self.policy.remote else "cannot be remote"
            )
            raise DefinitionError(f"the reconciler of {name} runs where {name} does, so it {need}")
        if self.policy.atomic:
            raise DefinitionError(f"{name} is atomic, so it is never unknown: drop its reconciler")
        if not self._states_settle:
            raise DefinitionError(
                f"{name} has a reconciler, so it must state settle=: how long its provider may "
                "take to finish a request and show it in a lookup"
            )
        self.policy = replace(self.policy, remote_lookup=remote and checked_remote_name(remote))
        self._attach("reconciler", "reconciler", Handler(function))
        return function

    def stands_for(self, given: object) -> bool:
        """Whether that is this operation, or the task that is its handler."""
        task = self.handler.task
        return given is self or bool(task and is_task(given) and task.name == cast(Any, given).name)

    @property
    def effective_policy(self) -> Policy:
        settle = self.policy.settle + (self._lookup_lag if self.reconciler else 0)
        return replace(self.policy, settle=settle, reconciled=self.reconciler is not None)

    def _check_outcomes(self, role: Role) -> None:
        if role == "participant":  # its stub has the options
            return
        is_action = role in ("action", "fallback", "subscriber")
        try:
            again, finish = map(self.handler.may_return, (Again, Finish))
        except DefinitionError:  # only a step's annotation must be readable
            return
        if again and not self.policy.rounds:
            need = "give it rounds=" if is_action else "only a step has rounds; raise TryAgain"
            raise DefinitionError(f"it may return Again: {need}")
        if finish and role not in ("action", "fallback"):
            raise DefinitionError("it may return Finish, which only a step of a saga can")

    def _check_has_the_key(self, options: Mapping[str, Any]) -> None:
        """A provider's promise holds only for a request that carries the key."""
        task = self.handler.task
        if not (
            "remote" in options
            or "ctx" in self.handler.parameters
            or (task and task.uses("request", "id"))
        ):
            key = "self.request.id" if task else "ctx.idempotency_key"
            raise DefinitionError(
                f"it has no way to get {key}, which its provider needs to recognise a repeat. If "
                "it makes its own key, give it idempotent=True"
            )

    def _attach(self, slot: str, kind: str, part: object) -> None:
        name = self.handler.name
        if getattr(self, slot) is not None:
            raise DefinitionError(f"{name} already has a {kind}")
        if importing_module() != self.module:
            raise DefinitionError(
                f"the {kind} of {name} belongs in its module, {self.module}: import order must "
                "not change a saga"
            )
        setattr(self, slot, part)
        try:
            for watcher in self.watchers:
                watcher()
        except DefinitionError:
            setattr(self, slot, None)
            raise


class CompensationDecorator(Protocol):
    def __call__(self, function: Callable[Q, S], /) -> Operation[Q, S]: ...


class Step(Operation[P, R_co]):
    """An action, and the compensation that undoes it."""

    role: ClassVar[Role] = "action"

    def __init__(self, function: Callable[P, R_co], options: Mapping[str, Any]) -> None:
        super().__init__(function, self.role, options)
        self.name: str = options.get("name", self.handler.name)
        self.pivot: bool = options.get("pivot", False)
        self.best_effort: bool = options.get("best_effort", False)
        self.shape = {name: options[name] for name in options.keys() & SHAPE_OPTIONS}
        self.compensation: Operation[..., Any] | None = None
        self.void_operation: Operation[..., Any] | None = None
        self.next_alternative: Fallback[..., Any] | None = None
        self.result_type = self.handler.result_type()
        self.codec = Codec(self.result_type, f"the result of {self.handler.name}")
        self.returns_secrets = self.codec.holds_secrets
        self.may_finish = self.handler.may_return(Finish)
        self._always_finishes = self.handler.succeeds_only_with(Finish)

    def alternatives(self) -> Iterator["Step[..., Any]"]:
        """Itself, and then its fallbacks."""
        yield self
        if self.next_alternative:
            yield from self.next_alternative.alternatives()

    @property
    def codecs(self) -> list[Codec]:
        """Those by which its result was validated."""
        return [self.codec]

    def plan(self, name: str) -> StepPlan:
        return StepPlan(name, self.pivot, self.best_effort)

    def done(self, value: object, storage: ValueSettings, as_json: bool = False) -> Answer:
        stored = self.codec.encode(self.codec.validate(value, storage, as_json), storage)
        # So that its reconciler's `Done`, or an operator's, means what its handler's would.
        return Answer(Outcome.DONE, value=stored, finishes=self._always_finishes)

    def restore(
        self, stored: str, emits: str, keyring: Keyring, seen: list[Any] | None = None
    ) -> Any:
        return self.codec.decode(stored, keyring, seen)

    def as_json(self, data: Any) -> Any:
        """A stored result, as it is passed to another service."""
        return data

    @overload
    def compensate(
        self, function: Callable[Q, S], /, *, bind: Bind = None, **options: Unpack[OperationOptions]
    ) -> Operation[Q, S]: ...
    @overload
    def compensate(
        self, /, *, bind: Bind = None, **options: Unpack[OperationOptions]
    ) -> CompensationDecorator: ...
    def compensate(
        self, function: Any = None, /, *, bind: Bind = None, **options: Unpack[OperationOptions]
    ) -> Any:
        """Declares how to undo this step. It inherits only the queue, unless it is a task."""
        declare = partial(self._declare_undoing, "compensation", bind or {}, options)
        return declare if function is None else declare(function)

    @overload
    def void(
        self, function: Callable[Q, S], /, *, bind: Bind = None, **options: Unpack[OperationOptions]
    ) -> Operation[Q, S]: ...
    @overload
    def void(
        self, /, *, bind: Bind = None, **options: Unpack[OperationOptions]
    ) -> CompensationDecorator: ...
    def void(
        self, function: Any = None, /, *, bind: Bind = None, **options: Unpack[OperationOptions]
    ) -> Any:
        """Declares how to withdraw what was `Accepted`. It raises `Rejected` if it is too late."""
        if self.policy.atomic or not self.is_users:
            raise DefinitionError(f"{self.name} never returns Accepted, so it has nothing to void")
        declare = partial(self._declare_undoing, "void", bind or {}, options)
        return declare if function is None else declare(function)

    @overload
    def fallback(
        self, function: Callable[Q, S], /, *, bind: Bind = None, **options: Unpack[FallbackOptions]
    ) -> "Step[Q, S]": ...
    @overload
    def fallback(
        self, /, *, bind: Bind = None, **options: Unpack[FallbackOptions]
    ) -> "StepDecorator": ...
    def fallback(
        self, function: Any = None, /, *, bind: Bind = None, **options: Unpack[FallbackOptions]
    ) -> Any:
        """Declares what runs once this step is known not done, and gives its result instead."""

        def declare(function: Callable[Q, S]) -> Step[Q, S]:
            if not callable(function):
                raise DefinitionError(f"a fallback is a function or a task, not {function!r}")
            if isinstance(function, Step):
                raise DefinitionError(
                    f"{function.name} is a step already; give @{self.name}.fallback a function or "
                    "a task"
                )
            inherited = {} if self.policy.remote else self._inherited(function)
            step = Fallback(function, {**inherited, **options})
            self._adopt("next_alternative", "fallback", step, bind or {})
            return step

        return declare if function is None else declare(function)

    def _declare_undoing(
        self, kind: str, bind: Mapping[str, str], options: Mapping[str, Any], function: Any
    ) -> Operation[..., Any]:
        if self.policy.remote and not options.keys() & {"remote", "queue"}:
            # Or a stub's empty body would pass for the compensation.
            raise DefinitionError(
                f"{self.name} is remote, so its {kind} must name a command with remote=, "
                "or a queue= on which to run here"
            )
        operation = Operation(function, "compensation", {**self._inherited(function), **options})
        self._adopt("void_operation" if kind == "void" else kind, kind, operation, bind)
        return operation

    def _inherited(self, function: object) -> dict[str, Any]:
        return {} if is_task(function) else {"queue": self.policy.queue or None}

    def _adopt(
        self, slot: str, kind: str, operation: Operation[..., Any], bind: Mapping[str, str]
    ) -> None:
        operation.watchers, operation.bind = self.watchers, bind
        check_binds("bind", bind, operation.handler.parameters)
        self._attach(slot, kind, operation)


class Fallback(Step[P, R_co]):
    role = "fallback"


def check_binds(option: str, given: Mapping[str, str], parameters: Collection[str]) -> None:
    for name in given.keys() - parameters:
        raise DefinitionError(
            f"{option} names {name!r}, which is not one of its parameters. "
            + suggestion(name, parameters)
        )


class EachStep(Step[P, R_co]):
    """To type checkers, a step with `each`, whose result is the list of its handler's."""


class EachStepDecorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> EachStep[P, R]: ...


class StepDecorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Step[P, R]: ...


@overload
def step(function: Callable[P, R], /) -> Step[P, R]: ...
@overload
def step(**options: Unpack[EachStepOptions]) -> EachStepDecorator: ...
@overload
def step(**options: Unpack[StepOptions]) -> StepDecorator: ...
def step(function: Any = None, /, **options: Any) -> Any:
    """Declares a step that any saga can `add`."""
    if function is None:
        return lambda function: Step(function, options)
    return Step(function, options)
