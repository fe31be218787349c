"""Random sagas and flows, with every shape."""

from dataclasses import replace

from sagas.core.plan import FlowPlan, Plan, StepPlan
from sagas.core.state import Shape
from sagas.definition.options import policy_from

SETTLE = 20
BASE = replace(policy_from("action", {"queue": "q"}), settle=SETTLE, patience=2000)


class Plans:
    """`traits` holds what a plan does not: how each handler's provider and service behave."""

    def __init__(self, random):
        self.random, self.traits, self.shapes, self.children = random, {}, {}, {}
        style = random.choice(["line", "line", "line", "wide", "wide", "flow"])
        self.root = self.flow() if style == "flow" else self.saga("root", style == "wide")

    def chance(self, share):
        return self.random.random() < share

    def policy(self, saga, name):
        choice = self.random.choice
        kind = choice(["local"] * 5 + ["atomic", "remote", "guarded", "webhook"])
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
            policies[step_name] = self.policy(name, step_name)
            if wide and not step.pivot:
                step = self.widened(name, step, [each.name for each in steps], past_pivot, parent)
            past_pivot |= step.pivot
            if step.child:
                policies[step_name] = replace(BASE, atomic=True)
            if step.prepared:
                policies[f"{step_name}.prepare"] = replace(
                    BASE, idempotent=True, key_ttl=1e9, settle=0
                )
            if step.child or not (
                past_pivot or step.signal or (step.best_effort and self.chance(0.5))
            ):
                policies[f"{step_name}.compensate"] = self.policy(name, f"{step_name}.compensate")
            steps.append(step)
        return Plan(name, tuple(steps), policies)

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
        policies = {name: self.policy("root", name) for name in names}
        return Plan("root", tuple(steps), policies, flow=FlowPlan("Start", "End", "Undone", 3000))
