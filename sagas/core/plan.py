"""What a saga is to the state machine: named steps, and a policy per handler."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise

from sagas.core.cached import cached_property

COMPENSATE = ".compensate"
PREPARE = ".prepare"  # evaluates a step's `when`, `each` and `delay`
RECONCILE = ".reconcile"
VOID = ".void"  # withdraws a request that was accepted
HOOK = "on."
_INSTANCE = re.compile(r"\[\d+\]|:.*")
_VOID = re.compile(r"([^.]+)\.void(:\d+)?")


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
    # The names under which another service runs the handler and the reconciler.
    remote: str = ""
    remote_lookup: str = ""
    # Across all workers: attempts at once, and attempts in so many seconds.
    max_in_flight: int = 0
    rate: tuple[int, float] | None = None
    # With no `retry=` given, lost replies do not use up attempts for as long as `patience` lasts.
    persistent: bool = False
    # For a renamed step, its task under each name, oldest first. They share pauses and limits.
    tasks: tuple[str, ...] = ()
    rounds: int = 0  # 0 for a handler that must not return Again

    @cached_property
    def claimable_ahead(self) -> bool:
        """Whether it may be claimed before its handler starts. Safe only if it is idempotent."""
        resendable = (
            self.idempotent
            and self.attempts > 1
            and self.key_ttl >= 10 * (self.timeout + self.settle)
        )
        return resendable and not (self.atomic or self.limited)

    @cached_property
    def limited(self) -> bool:
        return bool(self.max_in_flight or self.rate)


@dataclass(frozen=True)
class StepPlan:
    name: str
    pivot: bool = False
    best_effort: bool = False
    needs: tuple[str, ...] | None = None  # None is every earlier step
    prepared: bool = False
    concurrency: int = 0  # of its items; 0 for a step without `each`
    child: bool = False
    signal: bool = False
    signal_timeout: float | None = None
    fallbacks: tuple[str, ...] = ()  # in the order in which they are tried
    # In a flow: the event that it takes, those that it may return, and the one for its failure.
    on: str = ""
    emits: tuple[str, ...] = ()
    failure: str = ""


@dataclass(frozen=True)
class FlowPlan:
    """What all services of a flow agree on: three events, and how long it may stand still."""

    starts: str
    completes: str
    fails: str
    deadline: float


@dataclass(frozen=True)
class Subscription:
    """One service's part in a flow: a step or, without one, an `on` handler."""

    name: str
    step: StepPlan | None
    policies: dict[str, Policy]


@dataclass(frozen=True)
class Plan:
    """Operations are named `<step>`, `<step>.compensate` and `on.<state>.<handler>:<arrival>`.

    Where a step is used several times in one run, `<step>[<n>]` stands for `<step>`. A void is
    `<step>.void`, and a further one `<step>.void:<attempt>`. A fallback is named like a step, and
    has the position of its step.
    """

    saga: str
    steps: tuple[StepPlan, ...]
    policies: dict[str, Policy]
    publish: tuple[str, ...] = ()  # the fields and results that lifecycle events hold
    flow: FlowPlan | None = None
    # The best-effort steps and child sagas whose results something may decide on.
    read: tuple[str, ...] = ()
    # The names that other versions of the code have for its steps, each with the one it has here.
    aliases: dict[str, str] = field(default_factory=dict)
    deadline: float | None = None  # seconds from the start of a run

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(step.name for step in self.steps)

    @cached_property
    def positions(self) -> dict[str, int]:
        places = enumerate(self.steps)
        return {name: place for place, step in places for name in (step.name, *step.fallbacks)}

    @cached_property
    def _by_name(self) -> dict[str, StepPlan]:
        fallbacks = {
            name: StepPlan(name, step.pivot, step.best_effort, concurrency=step.concurrency)
            for step in self.steps
            for name in step.fallbacks
        }
        return {step.name: step for step in self.steps} | fallbacks

    @cached_property
    def pivots(self) -> tuple[str, ...]:
        return tuple(name for name, step in self._by_name.items() if step.pivot)

    @cached_property
    def branches(self) -> tuple[StepPlan, ...]:
        return tuple(step for step in self.steps if step.needs is not None)

    @cached_property
    def has_items(self) -> bool:
        return bool(self.flow) or any(step.concurrency for step in self.steps)

    @cached_property
    def has_fallbacks(self) -> bool:
        return any(step.fallbacks for step in self.steps)

    @cached_property
    def has_voids(self) -> bool:
        return any(map(is_void, self.policies))

    @cached_property
    def is_straight(self) -> bool:
        """Whether each step is one handler, with no alternative and nothing to withdraw."""
        waits = any(step.child or step.signal for step in self.steps)
        return not (waits or self.has_items or self.has_fallbacks or self.has_voids)

    @cached_property
    def hooks(self) -> tuple[str, ...]:
        return tuple(name for name in self.policies if is_hook(name))

    def own_name(self, operation: str) -> str:
        """What this plan calls an operation that is given by any name of its step."""
        return renamed(operation, self.aliases)

    def policy(self, operation: str) -> Policy:
        return self.policies[handler_of(operation)]

    def action(self, operation: str) -> StepPlan | None:
        """The step, if the operation is its action."""
        return self._by_name.get(handler_of(operation))

    def compensation(self, action: str) -> str | None:
        return action + COMPENSATE if handler_of(action) + COMPENSATE in self.policies else None

    def void(self, action: str) -> str | None:
        return action + VOID if handler_of(action) + VOID in self.policies else None

    def alternatives(self, action: str) -> tuple[str, ...]:
        """The action of a step or of an item and then its fallbacks, given any of them."""
        name = handler_of(action)
        if not (self.has_fallbacks and name in self.positions):
            return (action,)
        step, item = self.steps[self.positions[name]], action[len(name) :]
        return tuple(each + item for each in (step.name, *step.fallbacks))

    def never_parks(self, operation: str) -> bool:
        if is_void(operation):
            operation = action_of(operation)
        step = self.action(operation)
        if step is None:
            return is_hook(operation)
        names = self.alternatives(step.name)
        # "Unknown" would pass for "not done".
        if step.failure or names[0] in self.read or names[-1] != step.name:
            return False
        # Rule: the outcome of a best-effort step with a compensation is established.
        return step.best_effort and not self.compensation(operation)

    def with_results_read(self, names: Collection[str]) -> "Plan":
        read = {step.name for step in self.steps if step.best_effort or step.child} & {*names}
        return replace(self, read=tuple(sorted({*self.read, *read})))

    def left_standing(self) -> list[str]:
        """The steps without a compensation that a later or parallel step's failure would leave."""
        steps = [step for step in self.steps if not step.best_effort]
        if self.flow:
            ends = (self.flow.completes, self.flow.fails)
            done_early = [step for step in self.steps if step.on not in ends]
        elif self.pivots:
            done_early = list(self.steps[: self.positions[self.pivots[0]]])
        else:
            end = self.positions[steps[-1].name] if steps else 0
            is_alone = end < len(self.steps) and not (self.branches or self.steps[end].concurrency)
            done_early = list(self.steps[:end] if is_alone else self.steps)
        return [
            name
            for step in done_early
            for name in (step.name, *step.fallbacks)[step.signal or step.child :]
            if not self.compensation(name)
        ]

    def edges(self) -> dict[str, list[str]]:
        """For each step and fallback of a saga, the ones that it comes directly after."""
        edges: dict[str, list[str]] = {}
        ends: list[str] = []
        for step in self.steps:
            edges[step.name] = needs = ends if step.needs is None else list(step.needs)
            ends = [*(each for each in ends if each not in needs), step.name]
            edges |= {name: [last] for last, name in pairwise((step.name, *step.fallbacks))}
        return edges

    def under(self, deployed: "Plan") -> "Plan":
        """These steps with today's policies, so that a fix reaches runs in flight."""
        aliases = self._aliases_under(deployed)
        read = self.with_results_read([aliases.get(name, name) for name in deployed.read])
        return replace(read, policies=self.policies | deployed.policies, aliases=aliases)

    def _aliases_under(self, deployed: "Plan") -> dict[str, str]:
        # Code that knows a step has the last word, since it may have reused one of its old names.
        found = {old: new for old, new in self.aliases.items() if new not in deployed.policies}
        for new in dict.fromkeys(deployed.aliases.values()):
            names = names_of(new, deployed.aliases)
            own = {found.get(name, name) for name in names} & self.positions.keys()
            if len(own) == 1:
                found |= dict.fromkeys(set(names) - own, min(own))
        return found

    def joined_by(self, subscriptions: Iterable[Subscription]) -> "Plan":
        steps, policies = list(self.steps), dict(self.policies)
        for each in subscriptions:
            steps += [each.step] if each.step else []
            policies |= each.policies
        return replace(self, steps=tuple(steps), policies=policies)


@lru_cache(maxsize=4096)
def handler_of(operation: str) -> str:
    return _INSTANCE.sub("", operation)


def action_of(operation: str) -> str:
    """Of a compensation or a void. Any other operation is its own."""
    found = VOID in operation and _VOID.fullmatch(operation)
    return found[1] if found else operation.removesuffix(COMPENSATE)


def is_void(operation: str) -> bool:
    return VOID in operation and _VOID.fullmatch(operation) is not None


@lru_cache(maxsize=4096)
def step_of(operation: str) -> str:
    return action_of(handler_of(operation)).removesuffix(PREPARE)


def renamed(operation: str, names: Mapping[str, str]) -> str:
    """The same operation, of the step that `names` maps its step to."""
    if names and (step := step_of(operation)) in names:
        return names[step] + operation[len(step) :]
    return operation


def names_of(step: str, aliases: Mapping[str, str]) -> list[str]:
    """Each name of the step that has this one, with the one that they stand for last."""
    step = aliases.get(step, step)
    return [*(name for name, each in aliases.items() if each == step), step]


def item_of(operation: str) -> int | None:
    return int(operation.partition("[")[2].partition("]")[0]) if "[" in operation else None


def is_hook(operation: str) -> bool:
    # A step may itself be called "on"; its compensation has only one dot.
    return operation.startswith(HOOK) and operation.count(".") == 2
