"""Plays worker, sweeper and operator to the state machine, on a clock of its own."""

from copy import deepcopy
from dataclasses import replace
from itertools import count

from msgspec import structs

from sagas.core.decide import decide
from sagas.core.events import (
    Answer,
    Cancel,
    ClaimRequested,
    Outcome,
    ReconcileResult,
    Report,
    Resolve,
    RetryRequested,
    Start,
    Tick,
)
from sagas.core.plan import Plan, StepPlan
from sagas.core.run import RunState
from sagas.core.state import Attempt
from sagas.definition.options import policy_from

DONE = Answer(Outcome.DONE, value="1")
REJECTED = Answer(Outcome.REJECTED, "no")
TRY_AGAIN = Answer(Outcome.TRY_AGAIN, "busy")
NOT_DONE = Answer(Outcome.NOT_DONE)
ERROR = Answer(Outcome.UNKNOWN, "TimeoutError")
TIMEOUT, SETTLE, LEASE, HOUR = 30, 60, 10, 3600
PARKED = "manual_intervention"


def plan_of(pivot=False, best_effort=False, compensated=True, undo=None, hooks=(), **options):
    """Steps a, b and c. The options are b's, and `undo` holds those of its compensation."""
    base = replace(policy_from("action", {"queue": "q"}), timeout=TIMEOUT, attempts=3)
    policies = {"a": base, "a.compensate": base, "b": replace(base, **options), "c": base}
    if compensated:
        policies["b.compensate"] = replace(base, **undo or {})
    policies |= {f"on.{state}.h": policy_from("hook", {"queue": "q"}) for state in hooks}
    return Plan("s", (StepPlan("a"), StepPlan("b", pivot, best_effort), StepPlan("c")), policies)


class Driver:
    """Begins with step a done and step b queued."""

    def __init__(self, **options):
        self.now, self.outbox, self.history = 1000.0, {}, []
        self.alive, self.served, self._tokens = set(), True, count()
        self.run = RunState("00000000-0000-7000-8000-000000000001", plan_of(**options), self.now)
        self.apply(Start())
        self.do("a", DONE)

    @property
    def state(self):
        return self.run.state

    @property
    def queued(self):
        return [each.operation + "?" * each.lookup for each in self.outbox.values()]

    def cause(self, name="b"):
        return self.run.holds[name].cause

    def apply(self, event):
        before = deepcopy(self.run)
        run, effects = decide(self.run, event, self.now)
        assert self.run == before, "decide changed its input"
        changed = {
            name for name, each in run.operations.items() if each != before.operations.get(name)
        }
        assert changed == effects.changed
        for message in effects.withdraw:
            del self.outbox[message.id]
        self.outbox |= {message.id: message for message in effects.send}
        self.run = run
        self.history += effects.history
        return effects

    def take(self, name):
        """`b?` is b's lookup. Returns the claim, or None if it was not given."""
        [message] = (
            m for m, label in zip(self.outbox.values(), self.queued, strict=True) if label == name
        )
        token = f"t{next(self._tokens)}"
        self.apply(ClaimRequested(message.operation, message.lookup, message.number, token, LEASE))
        claim = self.run.operations[message.operation].claim(token)
        return claim and (message.operation, claim)

    def report(self, taken, answer):
        name, claim = taken
        self.alive.discard(claim.token)
        if isinstance(claim, Attempt):
            return self.apply(Report(name, claim.token, answer))
        return self.apply(ReconcileResult(name, claim.token, claim.key, answer))

    def do(self, name, answer):
        self.wait_for(name)
        self.report(self.take(name), answer)

    def keep_alive(self, taken):
        self.alive.add(taken[1].token)
        return taken

    def wait(self, seconds):
        """Ticks only when the run says that it is due, as the sweeper does."""
        end = self.now + seconds
        while self.run.due_at <= end:
            self._tick()
        self.now = end

    def wait_for(self, name):
        began = self.now
        while name not in self.queued:
            assert self.run.due_at < began + 2 * HOUR, (
                f"{name} never came: {self.state} {self.queued}"
            )
            self._tick()
        return self.now - began

    def judge(self):
        """Has the reconciler say NotDone until it is believed."""
        while self.run.operations["b"].in_doubt:
            self.do("b?", NOT_DONE)

    def cancel(self):
        self.apply(Cancel())

    def retry(self):
        self.apply(RetryRequested())

    def resolve(self, answer, name="b"):
        self.apply(Resolve(name, answer))

    def deploy(self, **options):
        self.run = structs.replace(self.run, plan=self.run.plan.under(plan_of(**options)))

    def _tick(self):
        self.now = max(self.now, self.run.due_at)
        served = {("q", each.task): self.now for each in self.outbox.values() if self.served}
        self.apply(Tick(dict.fromkeys(self.alive, self.now + LEASE), served))
        assert self.run.due_at > self.now, "the sweeper would spin"
