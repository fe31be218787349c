"""The core mode. Stand-ins for the runtime are coroutines, which may be stopped at any `yield`."""

import heapq
from dataclasses import dataclass, replace
from itertools import count
from math import inf

from msgspec import structs

from sagas import Refused
from sagas.core import events
from sagas.core.decide import decide, ending, held
from sagas.core.events import Answer, InternalMessage, MessageKind, Outcome
from sagas.core.run import Locking, Parent, Progress, RunState
from sagas.core.state import Attempt, Standing
from tests.simulation import judge, operators
from tests.simulation.providers import TRY_AGAIN, Violation
from tests.simulation.scenario import Scenario

LEASE = 10
TROUBLED_STEPS = 260
MAX_STEPS = 40_000


@dataclass
class Actor:
    steps: object
    frozen_until: float = 0
    lease_renewed_from: float = 0
    lease_lapsed: bool = False
    must_report: bool = False  # it sent a request after it had stopped, and is assumed to live
    tokens: tuple = ()
    sweeps: str = ""


class World(Scenario):
    def __init__(self, seed):
        super().__init__(seed)
        self.now, self.steps = 1000.0, 0
        self.versions, self.outbox, self.lock_queue = {}, {}, {}
        self.actors, self.timers, self.numbers = [], [], count()
        self.down_until, self.deployed, self.priority = 0, {}, self.random.randint(1, 5)

    def play(self):
        locks = ("account",) if not self.plans.root.flow and self.random.random() < 0.12 else ()
        for _ in range(1 + len(locks)):
            self.create(
                self.plans.root, Progress(locks=locks, priority=self.priority), self.new_id()
            )
        while self.steps < TROUBLED_STEPS and self.step():
            self.cause_trouble()
        self.troubled = False
        self.drain()
        judge.at_rest(self)
        for _ in range(60):
            if not self.repair():
                return judge.at_end(self)
            self.drain()
        raise Violation("an operator cannot bring the run to an end")

    def repair(self):
        """Once all is calm: one run that needs it. False if none does."""
        self.lookups_fail = False
        if self.random.random() < 0.5:  # or else the repair comes while the provider is still down
            self.providers.calls_before_outage = inf
        self.now += 200
        run_id, asked = next(operators.repairs(self), (None, ()))
        for event in asked:
            self.spawn(self.apply, run_id, event)
        return bool(asked)

    def drain(self):
        while self.step():
            if self.steps > MAX_STEPS:
                raise Violation("the run neither ends nor parks")

    def after(self, delay, action):
        heapq.heappush(self.timers, (self.now + delay, next(self.numbers), action))

    def spawn(self, program, *arguments):
        actor = Actor(None)
        actor.steps = program(actor, *arguments)
        self.actors.append(actor)
        return actor

    def step(self):
        """Moves one actor, or else the clock. False when nothing is left to happen."""
        self.steps += 1
        for run in self.runs.values():
            # Several sweepers may look at one run.
            if run.due_at <= self.now:
                if not any(each.sweeps == run.id for each in self.actors) or self.trouble(0.02):
                    self.spawn(self.sweeper, run.id).sweeps = run.id
        if self.timers and self.timers[0][0] <= self.now:
            heapq.heappop(self.timers)[2]()
        elif awake := [each for each in self.actors if each.frozen_until <= self.now]:
            actor = self.random.choice(awake)
            if next(actor.steps, "ended") == "ended":
                self.actors.remove(actor)
        else:
            times = [each.frozen_until for each in self.actors] + [
                each[0] for each in self.timers[:1]
            ]
            times += [run.due_at for run in self.runs.values() if run.due_at > self.now]
            if min(times, default=inf) == inf:
                return False
            self.now = min(times)
        return True

    def cause_trouble(self):
        if not self.trouble(0.11):
            return
        kind = self.random.choice("kkffffhhdoooxp")
        actor = self.random.choice(self.actors) if self.actors else None
        if kind == "k" and actor and not actor.must_report:
            self.log(f"killed: {actor.tokens}")
            self.actors.remove(actor)
        elif kind == "f" and actor:
            self.freeze(actor)
        elif kind == "h" and actor:  # slow, and alive
            actor.frozen_until = max(actor.frozen_until, self.now + self.random.uniform(0, 60))
        elif kind == "d":
            self.down_until = self.now + self.random.choice([3, 40, 300])
        elif kind == "o":
            self.spawn(operators.meddle, self)
        elif kind == "x":
            self.spawn(operators.signal, self)
        elif kind == "p":  # a deploy makes a handler idempotent, and lowers every `rounds`
            name, policy = self.random.choice(list(self.plans.root.policies.items()))
            if self.plans.traits.get(("root", name)) == "local":
                self.deployed[name] = replace(policy, idempotent=True)
            for name, policy in (self.plans.root.policies | self.deployed).items():
                if policy.rounds:
                    self.deployed[name] = replace(policy, rounds=1)

    def freeze(self, actor):
        duration = self.random.choice([12, 50, 100, 400])
        self.log(f"frozen for {duration} s: {actor.tokens}")
        actor.frozen_until, actor.lease_lapsed = self.now + duration, True
        actor.lease_renewed_from = actor.frozen_until

    def new_id(self):
        return f"00000000-0000-7000-8000-{next(self.numbers):012x}"

    def create(self, plan, progress, run_id):
        run = RunState(run_id, plan, progress=progress)
        run, effects = decide(run, events.Start(), 0)
        self.versions[run.id] = 0
        self.store(structs.replace(run, created_at=self.now, due_at=self.now + run.due_at), effects)

    def store(self, run, effects):
        self.versions[run.id] += 1
        self.record(run, effects)
        for message in effects.withdraw:
            del self.outbox[message.id]
        for message in effects.send:
            self.post(message, self.worker)
        for letter in effects.messages:
            self.post(letter, self.courier)

    def post(self, mail, program):
        """The broker may lose, double and delay it. The outbox sends it until it is dealt with."""
        self.outbox[mail.id] = mail

        def send():
            if self.outbox.get(mail.id) is mail:
                if not self.trouble(0.08):
                    self.spawn(program, mail)
                if self.trouble(0.08):
                    self.after(self.random.choice([0, 30, 300]), lambda: self.spawn(program, mail))
                self.after(25, send)

        send()

    def commit(self, actor, run_id, decision, with_it=lambda run: None):
        """Compare and swap, as the engine does it. Returns the run as it then is."""
        while True:
            while self.now < self.down_until:
                actor.frozen_until = max(actor.frozen_until, self.down_until)
                yield
            before, version, now = self.runs[run_id], self.versions[run_id], self.now
            if self.deployed and before.plan.saga == "root":
                before = structs.replace(
                    before, plan=replace(before.plan, policies=before.plan.policies | self.deployed)
                )
            yield
            if self.versions[run_id] != version:
                continue
            run, effects = decision(before, now)
            if effects or run.due_at != before.due_at:
                with_it(run)
                self.store(run, effects)
                yield
                if self.trouble(0.04):  # the acknowledgement was lost
                    with_it = lambda run: None  # noqa: E731
                    continue
            return run

    def apply(self, actor, run_id, event):
        try:
            yield from self.commit(actor, run_id, lambda run, now: decide(run, event, now))
        except Refused as refusal:
            self.log(f"refused: {refusal}")

    def take(self, actor, message):
        actor.tokens += (token := f"t{next(self.numbers)}",)
        guarded = self.trait(message.saga, message.operation) == "guarded"
        return events.ClaimRequested(
            message.operation, message.lookup, message.number, token, LEASE, guarded
        )

    def worker(self, actor, message):
        take = self.take(actor, message)
        run = yield from self.commit(actor, message.run_id, lambda run, now: decide(run, take, now))
        while found := held(run, actor.tokens[-1]):
            run = yield from self.perform(actor, run, *found)

    def perform(self, actor, run, name, claim):
        is_attempt, with_it = isinstance(claim, Attempt), lambda run: None
        stale = self.now >= claim.deadline or (
            is_attempt and claim.standing is not Standing.RUNNING
        )
        if stale or self.trouble(0.05):  # a worker that shuts down hands its claims back too
            answer = Answer(Outcome.HANDED_BACK)
        else:
            if self.trouble(self.freezes):
                self.freeze(actor)
            yield
            answer, with_it = self.call(actor, run, name, claim)
            answer = self.perhaps_again(run, name, answer)
            if not is_attempt and self.trouble(0.3):  # its answer grows stale on the way
                actor.frozen_until = max(actor.frozen_until, self.now + self.random.uniform(0, 100))
            if is_attempt and not actor.must_report and self.trouble(0.08):
                self.log(f"killed: {actor.tokens}")
                actor.tokens += ("none",)
                return run
            yield
        actor.tokens += (token := f"t{next(self.numbers)}",)

        def chained(run, now):
            offer = events.Offer(token, LEASE, "q" if token[-1] < "6" else "another")
            return decide(run, ending(name, claim, answer), now, offer)

        try:
            run = yield from self.commit(actor, run.id, chained, with_it)
        except Refused:  # an atomic attempt that was revoked
            answer = TRY_AGAIN
            run = yield from self.commit(actor, run.id, chained)
        actor.must_report, actor.tokens = False, (token,)
        return run

    def start_child(self, run, name, done):
        child, progress = self.new_id(), run.progress.for_child(Parent(run.id, name))
        plan = self.plans.children[run.plan.action(name).name]
        return structs.replace(done, child=child), lambda _: self.create(plan, progress, child)

    def priority_of(self, run):
        return self.priority

    def sweeper(self, actor, run_id):
        def tick(run, now):
            alive = (each for each in self.actors if each.lease_renewed_from <= now)
            leases = {token: now + LEASE for each in alive for token in each.tokens}
            served = {
                ("q", each.task): now for each in self.outbox.values() if hasattr(each, "task")
            }
            return decide(run, events.Tick(leases, served, self.down_until + LEASE), now)

        yield from self.commit(actor, run_id, tick)

    def courier(self, actor, letter):
        if letter.kind is MessageKind.LOCKS:
            self.lock_queue[letter.run_id] = None
            if self.runs[letter.run_id].progress.locking is Locking.RELEASED:
                del self.lock_queue[letter.run_id]
            for first in list(self.lock_queue)[:1]:
                tenure = self.runs[first].progress.tenure
                self.post(
                    InternalMessage(f"admit {first}", MessageKind.ADMIT, first, tenure=tenure),
                    self.courier,
                )
        else:
            yield from self.apply(actor, letter.run_id, letter)
        if self.outbox.get(letter.id) is letter:
            del self.outbox[letter.id]
