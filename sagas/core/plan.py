"""What a saga is to the state machine: named steps in order, and a policy per handler."""

from dataclasses import dataclass, replace

from sagas.core.cached import cached_property

COMPENSATE = ".compensate"
RECONCILE = ".reconcile"
HOOK = "on."


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How one operation is sent, timed and retried. Durations are seconds."""

    queue: str
    timeout: float
    settle: float
    attempts: int
    delay: float
    max_delay: float
    idempotent: bool
    key_ttl: float
    atomic: bool
    reconciled: bool
    # How long the operation may stay unknown, or without a worker, before a person is asked.
    patience: float


@dataclass(frozen=True)
class StepPlan:
    name: str
    pivot: bool = False
    best_effort: bool = False


@dataclass(frozen=True)
class Plan:
    """Operations are named `<step>`, `<step>.compensate` and `on.<state>.<handler>:<arrival>`."""

    saga: str
    steps: tuple[StepPlan, ...]
    policies: dict[str, Policy]

    @cached_property
    def positions(self) -> dict[str, int]:
        """The place of each action. Compensations and hooks have none."""
        return {step.name: position for position, step in enumerate(self.steps)}

    @cached_property
    def pivot(self) -> StepPlan | None:
        return next((step for step in self.steps if step.pivot), None)

    @cached_property
    def hooks(self) -> tuple[str, ...]:
        return tuple(name for name in self.policies if is_hook(name))

    def policy(self, operation: str) -> Policy:
        return self.policies[handler_of(operation)]

    def action(self, operation: str) -> StepPlan | None:
        position = self.positions.get(operation)
        return None if position is None else self.steps[position]

    def compensation(self, step: str) -> str | None:
        return step + COMPENSATE if step + COMPENSATE in self.policies else None

    def never_parks(self, operation: str) -> bool:
        step = self.action(operation)
        if step is None:
            return is_hook(operation)
        return step.best_effort and not self.compensation(operation)

    def under(self, deployed: "Plan") -> "Plan":
        """These steps with today's policies, so that a fix reaches runs in flight."""
        return replace(self, policies=self.policies | deployed.policies)


def handler_of(operation: str) -> str:
    return operation.partition(":")[0]


def step_of(operation: str) -> str:
    return handler_of(operation).removesuffix(COMPENSATE)


def is_hook(operation: str) -> bool:
    # A step may itself be called "on"; its compensation has only one dot.
    return operation.startswith(HOOK) and operation.count(".") == 2
