"""Random sagas and flows, with every shape."""

from dataclasses import replace

from sagas.core.plan import FlowPlan, Plan, StepPlan
from sagas.core.state import Shape
from sagas.definition.options import policy_from

SETTLE = 20
BASE = replace(policy_from("action", {"queue": "q"}), settle=SETTLE, patience=2000)


class Plans:
    """`traits` holds what a plan does not: how each handler's provider and service behave."""

    kinds = (*["local"] * 5, "atomic", "remote", "guarded", "webhook")

    def __init__(self, random):
        self.random, self.traits, self.shapes, self.children = random, {}, {}, {}
        self.finishers = set()
        # Half of the schedules stay plain, so that rare faults there are still found.
        self.is_process = self.chance(0.5)
        style = random.choice(["line", "line", "line", "wide", "wide", "flow"])
        self.root = self.flow() if style == "flow" else self.saga("root", style == "wide")
        self.roots = [self.root]

    def chance(self, share):
        return self.random.random() < share

    def sometimes(self, share):
        return self.is_process and self.chance(share)

    def action(self, saga, name):
        """Its policy, and that of its void."""
        policy = self.policy(saga, name, "webhook" if self.sometimes(0.25) else None)
        policies = {name: replace(policy, rounds=3 * self.sometimes(0.3))}
        if self.traits[saga, name] == "webhook" and self.sometimes(0.8):
            policies[f"{name}.void"] = self.policy(saga, f"{name}.void", "local")
        return policies

    def policy(self, saga, name, kind=None):
        choice = self.random.choice
        kind = kind or choice(self.kinds)
        self.traits[saga, name] = kind
        policy = replace(BASE, timeout=choice([15, 15, 120]), attempts=choice([1, 2, 3, 4]))
        if kind == "atomic":
            return replace(policy, atomic=True)
        remote = "service.command" if kind in ("remote", "guarded") else ""
        return replace(
            policy,
            remote=remote,
            remote_lookup=remote,
            idempotent=kind != "guarded" and self.chance(0.5),
            reconciled=kind != "guarded" and self.chance(0.5),
            key_ttl=choice([policy.timeout + 100, 1e6]),
            persistent=self.chance(0.5),
        )

    def saga(self, name, wide, parent=None):
        steps, policies, past_pivot = [], {}, False
        for step_name in "abcd"[: self.random.randint(2, 4 if wide and not parent else 3)]:
            step = StepPlan(step_name, pivot=not past_pivot and self.chance(0.1))
            step = replace(step, best_effort=not step.pivot and self.chance(0.12))
            policies |= self.action(name, step_name)
            if wide and not step.pivot:
                step = self.widened(name, step, [each.name for each in steps], past_pivot, parent)
            past_pivot |= step.pivot
            if step.child:
                policies[step_name] = replace(BASE, atomic=True)
            if step.child or step.signal:
                policies.pop(f"{step_name}.void", None)
            elif self.sometimes(0.1):
                self.finishers.add((name, step_name))
            if step.prepared:
                policies[f"{step_name}.prepare"] = replace(
                    BASE, idempotent=True, key_ttl=1e9, settle=0
                )
            if step.child or not (
                past_pivot or step.signal or (step.best_effort and self.chance(0.5))
            ):
                policies[f"{step_name}.compensate"] = self.policy(name, f"{step_name}.compensate")
            for number in range(self.random.randint(1, 2) if self.sometimes(0.35) else 0):
                step = replace(step, fallbacks=(*step.fallbacks, other := f"{step_name}{number}"))
                policies |= self.action(name, other)
                if f"{step_name}.compensate" in policies or (step.signal and not past_pivot):
                    policies[f"{other}.compensate"] = self.policy(name, f"{other}.compensate")
            steps.append(step)
        deadline = self.random.choice([20, 80, 300]) if self.sometimes(0.25) else None
        return Plan(name, tuple(steps), policies, deadline=deadline)

    def widened(self, saga, step, earlier, past_pivot, parent):
        if not past_pivot and self.chance(0.5):
            step = replace(step, needs=tuple(name for name in earlier if self.chance(0.4)))
        if self.chance(0.12) and not parent:
            return replace(step, signal=True, signal_timeout=self.random.choice([None, 60]))
        if self.chance(0.18) and not parent:
            self.children[step.name] = self.saga(f"child_{step.name}", self.chance(0.3), saga)
            step = replace(step, child=True)
        if self.chance(0.4):
            items = self.random.choice([None, 0, 2, 3])
            shape = Shape(
                skip=self.chance(0.2), items=items or 0, after=self.random.choice([0, 40])
            )
            self.shapes[saga, step.name] = shape
            concurrency = 0 if items is None else self.random.randint(1, 2)
            step = replace(step, prepared=True, concurrency=concurrency)
        return step

    def flow(self):
        """A chain from Start to End, with a side branch and reactions to the ends."""
        steps = [
            StepPlan("a", on="Start", emits=("A",)),
            StepPlan("b", on="A", emits=("End",), failure="Trouble"),
            StepPlan("c", best_effort=self.chance(0.3), on=self.random.choice(["Start", "A"])),
            StepPlan("d", on=self.random.choice(["Trouble", "End", "Undone"])),
        ]
        names = ["a", "b", "c", "d", "a.compensate", "b.compensate", "c.compensate"]
        policies = {name: self.policy("root", name) for name in names} | self.action("root", "a")
        return Plan("root", tuple(steps), policies, flow=FlowPlan("Start", "End", "Undone", 3000))
