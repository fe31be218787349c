"""What both modes share: the plans, the handlers, the providers and the record of commits."""

from math import inf
from random import Random

from msgspec import structs

from sagas.core import events
from sagas.core.events import Answer, Outcome
from sagas.core.plan import PREPARE, action_of, handler_of, is_void, step_of
from sagas.core.state import Attempt
from tests.simulation import judge
from tests.simulation.plans import Plans
from tests.simulation.providers import ERROR, NOT_DONE, REJECTED, Providers


class Scenario:
    """A mode adds `now`, `after`, `spawn`, `commit`, `apply`, `start_child` and `priority_of`."""

    def __init__(self, seed, plans=Plans):
        self.random = random = Random(seed)
        self.plans, self.harshness = plans(random), random.choice([0.3, 1, 1, 1.6])
        self.long_freezes, self.lookups_fail = random.random() < 0.5, random.random() < 0.04
        self.freezes = random.choice([0.12, 0.12, 0.4])  # the share of calls that begin with one
        self.providers, self.troubled = Providers(self), True
        self.runs, self.trace, self.history, self.answers = {}, [], [], {}
        self.written_off = set()  # child runs that an operator has answered for
        self.asleep_until, self.unwinding = {}, set()

    def log(self, line):
        self.trace.append((self.now, line))

    def trouble(self, share):
        return self.troubled and self.random.random() < share * self.harshness

    def record(self, run, effects):
        self.runs[run.id] = run
        for entry in effects.history:
            self.log((run.id[-2:], entry))
            self.history.append((run.id, entry))
        judge.commit(self, run, effects)

    def trait(self, saga, operation):
        return self.plans.traits.get((saga, handler_of(operation)))

    def call(self, actor, run, name, claim):
        """The answer, and what commits with it."""
        operation, providers, nothing = (run.id, name), self.providers, lambda run: None
        step, done = run.plan.action(name), self.done(run, name)
        if name.endswith(PREPARE):
            return structs.replace(
                done, shape=self.plans.shapes[run.plan.saga, step_of(name)]
            ), nothing
        if not isinstance(claim, Attempt):
            denial = REJECTED if run.plan.policy(name).rounds and self.trouble(0.3) else NOT_DONE
            found = done if providers.shows(operation, claim.key) else denial
            if providers.is_pending(operation, claim.key) and self.plans.is_process:
                found = Answer(Outcome.ACCEPTED, after=30)
            return ERROR if self.lookups_fail or self.trouble(0.15) else found, nothing
        if step and step.child:
            return self.start_child(run, name, done)
        if claim.atomic:
            if self.trouble(0.3):
                return self.random.choice([ERROR, Answer(Outcome.REJECTED, "no")]), nothing
            return done, lambda _: providers.land_after(0, operation, claim)
        if self.now >= claim.deadline and (actor.lease_lapsed or run.plan.policy(name).remote):
            if not self.long_freezes:
                return ERROR, nothing  # its own timeout came first
            actor.must_report = True
            providers.sent_after_stopping.add(operation)
        if is_void(name):
            action = run.operations[action_of(name)]
            number = run.operations[name].withdraws or inf  # 0 once it has been resolved
            key = [each.key for each in action.attempts if each.number <= number][-1]
            return providers.void(operation, claim, key, done), nothing
        if claim.guarded:
            return providers.behind_barrier(
                operation, claim, run.operations[name].forgiven, done
            ), nothing
        if self.trait(run.plan.saga, name) == "webhook":
            actor.must_report = True  # an acceptance that is lost is a request outside `settle`

            def reply(answer, id):
                for _ in range(self.random.choice([0, 1, 2]) if self.trouble(0.6) else 1):
                    event = events.Reply(name, claim.key, id, self.perhaps_again(run, name, answer))
                    delay = self.random.choice([0, 0, 20, 60]) if self.troubled else 0
                    self.after(delay, lambda: self.spawn(self.apply, run.id, event))  # noqa: B023

            return providers.accept(operation, claim, done, reply), nothing
        return providers.request(operation, claim, done), nothing

    def done(self, run, name):
        step = run.plan.action(name)
        emits = step.emits[0] if step and step.emits else ""
        finishes = (run.plan.saga, handler_of(name)) in self.plans.finishers
        answer = Answer(Outcome.DONE, value="1", emits=emits, finishes=finishes)
        return self.answers.setdefault((emits, finishes), answer)

    def perhaps_again(self, run, name, answer):
        """A handler with rounds takes most refusals for the end of this one."""
        has_rounds = answer.outcome is Outcome.REJECTED and run.plan.policy(name).rounds
        if has_rounds and self.random.random() < 0.8:
            return structs.replace(answer, outcome=Outcome.AGAIN, after=self.random.choice([0, 45]))
        return answer
