"""The shared plans, with limits and shorter times, as the engine expects a saga to look."""

from dataclasses import replace
from types import SimpleNamespace

from tests.simulation.plans import Plans

QUEUES = ("q", "r")


class LocalPlans(Plans):
    kinds = (*["local"] * 6, "atomic", "webhook")

    def __init__(self, random):
        # Only many quick idempotent steps make a slot claim ahead.
        self.is_bulk = random.random() < 0.3
        self._limited = 0 if self.is_bulk else random.choice([0, 0.3, 0.3])
        self._claimed_ahead = 0.9 if self.is_bulk else 0
        self._queues = QUEUES[: random.randint(1, 2)]
        super().__init__(random)
        self.roots.append(self.saga("other", wide=False))

    def policy(self, saga, name, kind=None):
        policy, choice = super().policy(saga, name, kind), self.random.choice
        policy = replace(policy, queue=choice(self._queues), max_delay=10, patience=300)
        if policy.timeout > 30:
            policy = replace(policy, timeout=30, key_ttl=choice([130, 1e6]))
        if not policy.atomic and self.chance(self._claimed_ahead):
            policy = replace(policy, idempotent=True, attempts=3, key_ttl=1e6)
        if self.chance(self._limited):
            policy = replace(policy, max_in_flight=choice([1, 2]))
        if self.chance(self._limited):
            policy = replace(policy, rate=choice([(1, 0.5), (3, 2.0)]))
        return policy

    def saga(self, name, wide, parent=None):
        plan = super().saga(name, wide, parent)
        return replace(plan, deadline=plan.deadline and min(plan.deadline, 50))


class Definition:
    """In place of a `Saga`. The input is its key, and `Handlers` stands for its code."""

    aliases = ()
    input = SimpleNamespace(differences=lambda *_: ())

    def __init__(self, plan):
        self.name, self.plan = plan.saga, lambda: plan
        self.operations = {name: _placed(each) for name, each in plan.policies.items()}

    def freeze(self):
        pass

    def accept(self, valid, storage):
        return valid


def _placed(policy):
    handler = SimpleNamespace(task=None, is_async=False)
    return SimpleNamespace(
        operation=SimpleNamespace(handler=handler, is_task=True),
        handlers=lambda: [handler] * (1 + policy.reconciled),
    )
