"""Schedules with several rare turns in a row, which random ones seldom reach."""

from dataclasses import replace
from math import inf

from sagas.core.events import Answer, Outcome, Reply
from sagas.core.plan import Plan, StepPlan
from tests.simulation.plans import BASE
from tests.simulation.providers import REJECTED
from tests.simulation.world import World

WITH_ROUNDS = replace(BASE, rounds=3)


class Staged(World):
    """Calm, except that each operation in `script` first gives those answers."""

    def __init__(self, plan, script, children=None):
        super().__init__(0)
        self.plans.root, self.plans.children, self._script = plan, children or {}, script
        self.plans.traits, self.plans.shapes, self.plans.finishers = {}, {}, set()
        self.harshness, self.lookups_fail, self.providers.calls_before_outage = 0, False, inf

    def call(self, actor, run, name, claim):
        if answers := self._script.get(name):
            return answers.pop(0), lambda run: None
        return super().call(actor, run, name, claim)

    def succeed_late(self, name):
        """Its first attempt, which has been refused."""
        run = next(each for each in self.runs.values() if name in each.operations)
        attempt = run.operations[name].attempts[0]
        self.providers.land_after(0, (run.id, name), attempt)
        self.spawn(self.apply, run.id, Reply(name, attempt.key, "late", self.done(run, name)))


def fewer_rounds_during_a_wait():
    plan = Plan("root", (StepPlan("a"),), {"a": WITH_ROUNDS})
    world = Staged(plan, {"a": [Answer(Outcome.AGAIN, after=45)]})
    world.after(10, lambda: world.deployed.update(a=replace(BASE, rounds=1)))
    return world


def late_success_beside_an_open_round():
    plan = Plan("root", (StepPlan("a"),), {"a": WITH_ROUNDS, "a.void": BASE})
    world = Staged(plan, {"a": [Answer(Outcome.AGAIN), Answer(Outcome.ACCEPTED, after=30)]})
    world.after(10, lambda: world.succeed_late("a"))
    return world


def late_success_in_a_failed_child():
    step = StepPlan("a", child=True, fallbacks=("b",))
    plan = Plan("root", (step,), {"a": replace(BASE, atomic=True), "a.compensate": BASE, "b": BASE})
    child = Plan("child", (StepPlan("c"),), {"c": BASE, "c.compensate": BASE})
    busy = Answer(Outcome.TRY_AGAIN, after=60)
    world = Staged(plan, {"c": [REJECTED], "b": [busy], "c.compensate": [busy]}, {"a": child})
    world.after(10, lambda: world.succeed_late("c"))
    return world
