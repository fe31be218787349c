"""One seed: a cluster takes runs while things go wrong, then recovers, and then is repaired."""

import logging
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from billiard.exceptions import SoftTimeLimitExceeded
from greenlet import GreenletExit, getcurrent
from msgspec import structs

from sagas import Refused
from sagas.api import pausing
from sagas.core import keys
from sagas.core.plan import handler_of
from sagas.core.run import Progress
from sagas.definition.inputs import ValidInput
from sagas.definition.waits import Spawn
from sagas.runtime import attempts, logs, starting
from sagas.runtime.engine import Committed
from sagas.runtime.unit_of_work import UnitOfWork
from sagas.store.changes import Change
from sagas.store.failures import UNAVAILABLE
from tests.simulation import judge, operators
from tests.simulation.plans import SETTLE
from tests.simulation.providers import ERROR, Violation
from tests.simulation.runtime import cluster, patches
from tests.simulation.runtime.checks import MAX_DELAY, MAX_TO_REST, Checks
from tests.simulation.runtime.definitions import Definition, LocalPlans
from tests.simulation.runtime.faults import Faults
from tests.simulation.runtime.kernel import START, Kernel
from tests.simulation.runtime.network import Network
from tests.simulation.scenario import Scenario

TROUBLED_SECONDS = 30
LOCKS = ("account", "stock", "seat")


@dataclass
class Call:
    """In place of a handler with its arguments."""

    handle: object
    spawn: object = None
    error: object = None
    lease_lapsed: bool = True
    must_report: bool = False

    def __call__(self, finish):
        return self.handle(self)

    def note_error(self, error):
        if not isinstance(error, (*UNAVAILABLE, Refused, SoftTimeLimitExceeded)):
            getcurrent().process.kernel.fail(error)
        return ""


class RuntimeWorld(Scenario):
    def __init__(self, seed, server):
        super().__init__(seed, LocalPlans)
        self.lookups_fail, self.providers.calls_before_outage = False, inf  # both last too long
        self.server, self.kernel, self.numbers = server, Kernel(self.random), count()
        plans = [*self.plans.roots, *self.plans.children.values()]
        self.definitions = {each.saga: Definition(each) for each in plans}
        self.faults, self.checks = Faults(self), Checks(self)
        self.queues, self.reader = cluster.Queues(self), server.new_store(lambda plan: plan)
        self.supervisor = self.kernel.process("supervisor")
        self.paused, self.started, self.provider_timers, self.seconds_to_rest = set(), set(), 0, 0
        self.claimants, self.running = {}, {}  # by token: the process, and its handler's end
        self.died_in_a_handler = set()
        self._owed, self._priorities, self._keys, self._clients = {}, {}, {}, []
        self.pools = self.random.choices(cluster.POOLS, k=self.random.randint(1, 2))
        self._slowness = 0.001 if self.plans.is_bulk else 0.3

    @property
    def now(self):
        return self.kernel.now

    @property
    def owed_reports(self):
        return [self.claimants[token] for token in self._owed]

    @property
    def figures(self):
        return {
            "runs": len(self.runs),
            "statements": self.network.statements,
            "virtual seconds": self.now - START,
            "seconds to rest": self.seconds_to_rest,
            "longest delay": self.checks.longest_delay,
        }

    def after(self, delay, action):
        self.provider_timers += 1

        def fire():
            self.provider_timers -= 1
            action()

        self.kernel.after(delay, fire)

    def latency(self):
        return self.random.uniform(0.0002, 0.004)

    def play(self):
        with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as folder:
            self.folder = Path(folder)
            self.server.reset(dead_entries=self.random.choice([0, 5000, 100_000]))
            self.network = Network(self, self.server, patch)
            patches.install(self.kernel, patch)
            cluster.install(patch)
            patch.setattr(attempts, "bound_call", self._bind)
            patch.setattr(logs.logger, "handle", self._on_log)
            self.kernel.run(self.supervisor.spawn(self._direct))

    def _direct(self):
        random, sleep = self.random, self.kernel.sleep
        self.workers = [cluster.Worker(self, *each) for each in zip("AB", self.pools, strict=False)]
        self._web = self._new_web()
        if random.random() < 0.5:
            self.supervisor.spawn(cluster.beat, self)
        if random.random() < 0.3:
            cluster.keep_busy(self)
        self.log(f"faults: {', '.join(self.faults.kinds)}")
        self._send_clients()
        for _ in range(TROUBLED_SECONDS):
            sleep(1)
            self.faults.disturb()
            for program in (operators.meddle, operators.signal):
                if self.runs and self.faults.happens("operators", 0.3):
                    self.spawn(program, self)
        self.troubled = False
        sleep(max(0, self.faults.over_at - self.now))
        for client in self._clients:
            if not client.ended.wait(MAX_DELAY):
                raise Violation("a start, a pause or a resume does not return")
        self.log("faults have stopped")
        self.seconds_to_rest = self._come_to_rest()
        judge.at_rest(self)
        self._repair()
        judge.at_end(self)
        for _ in range(MAX_DELAY):
            if not (left := self.checks.left_behind()):
                return self.checks.all_is_stored()
            sleep(1)
        raise Violation(f"left behind: {', '.join(left)}")

    def _come_to_rest(self):
        for seconds in range(1, MAX_TO_REST):
            self.kernel.sleep(1)
            self.checks.progress()
            if self.checks.is_at_rest() and all(each.dead for each in self._clients):
                return seconds
        raise Violation("a run neither ends nor parks")

    def _repair(self):
        for _ in range(60):
            stops = (
                attempt.stopped_at or 0
                for run in self.runs.values()
                for name in run.holds
                for attempt in run.operations[name].attempts
            )
            self.kernel.sleep(max(0, max(stops, default=0) + SETTLE + 1 - self.now))
            if not (needed := list(operators.repairs(self))):
                return
            for run_id, asked in needed:
                for event in asked:
                    self.spawn(self.apply, run_id, event)
            self._come_to_rest()
        raise Violation("an operator cannot bring the runs to an end")

    # Clients, and the web process that serves them

    def _send_clients(self):
        random, has_locks = self.random, self.random.random() < 0.6 and not self.plans.is_bulk
        for burst in range(random.randint(2, 4)):
            plan, at = random.choice(self.plans.roots), random.uniform(0, TROUBLED_SECONDS / 2)
            inputs = []
            for number in range(random.choice([10, 16] if self.plans.is_bulk else [1, 3, 6, 10])):
                locks = random.sample(LOCKS, random.randint(0, 2) * (has_locks and not plan.flow))
                inputs.append(_input(f"{burst}-{number}", tuple(locks), random.randrange(3)))
            singly = [[each] for each in inputs]
            for some in [inputs] if random.random() < 0.4 else singly + singly[:1]:
                self._priorities |= dict.fromkeys([e.key for e in some], random.randint(1, 5))
                self._client(at, self._start, plan.saga, some, False)
            for some in singly[:1] * 2:
                self._client(TROUBLED_SECONDS * 0.8, self._start, plan.saga, some, True)
        if "pauses" in self.faults.kinds:
            plan = random.choice(self.plans.roots)
            name = random.choice(plan.names)
            self._client(random.uniform(0, TROUBLED_SECONDS / 2), self._pause, plan.saga, name)

    def _client(self, delay, program, *arguments):
        def wait_and_run():
            self.kernel.sleep(delay)
            program(*arguments)

        self._clients.append(self.supervisor.spawn(wait_and_run))

    def _start(self, saga, inputs, again):
        def start(engine):
            origin = Progress(priority=self._priorities[inputs[0].key])
            found = starting.start(
                self.definitions[saga], inputs, UnitOfWork(engine), origin, again
            )
            self.started |= {each.run_id for each in found}

        self._insist(start)

    def _pause(self, saga, operation):
        self._insist(lambda engine: pausing.pause(engine, saga, operation, "", ""))
        self.paused.add(task := keys.task_name(saga, operation))
        self.log(f"{task} is paused")
        self.kernel.sleep(self.random.uniform(3, TROUBLED_SECONDS / 2))
        self.paused.remove(task)
        self.log(f"{task} is resumed")
        self._insist(lambda engine: pausing.resume(engine, saga, operation))

    def _insist(self, request):
        answered = []
        while not answered:
            self._request(lambda engine: answered.append(self._unless_refused(request, engine)))
            self.kernel.sleep(0 if answered else 0.5)

    def _request(self, request):
        def serve():
            with suppress(*UNAVAILABLE):
                request(getcurrent().process.engine)

        if self._web.is_dead:
            self._web = self._new_web()
        self._web.spawn(serve).ended.wait()

    def _unless_refused(self, request, engine):
        try:
            request(engine)
        except Refused as refusal:
            self.log(f"refused: {refusal}")

    def _new_web(self):
        process = self.kernel.process("web")
        process.engine = cluster.SimulatedEngine(self)
        return process

    # What `operators` and webhooks call. As in the core mode, their programs are generators.

    def spawn(self, program, *arguments):
        self._client(0, self._request, lambda engine: list(program(engine, *arguments)))

    def apply(self, engine, run_id, event):
        yield self._unless_refused(lambda engine: engine.apply(run_id, event), engine)

    def commit(self, engine, run_id, decision):
        before, store = engine.load(run_id), engine.store
        made = store.reads.with_items(before.run, partial(decision, before.run, before.now))
        if at := store.commits.save(change := Change(before, *made, before.now)):
            yield engine.announce([Committed(change.after(at, before.read_at), change.effects)])

    # Handlers

    def _bind(self, saga, storage, run, input, name, claim):
        return Call(partial(self._handle, run.id, name, claim))

    def _handle(self, run_id, name, claim, call):
        """A request leaves some time after the handler is entered, and its reply takes time too."""
        run, transaction = self.runs[run_id], self.network.transaction
        self.running[claim.token] = inf
        try:
            self._take_time(run, name)
            with self.kernel.checked():
                answer, with_it = self.call(call, self.runs[run_id], name, claim)
                answer = self.perhaps_again(run, name, answer)
            if isinstance(with_it, Spawn):
                call.spawn = with_it
            elif transaction:
                transaction.on_commit.append(partial(with_it, run))
            if call.must_report:
                self._owed[claim.token] = run_id, name
            self._take_time(run, name)
        except SoftTimeLimitExceeded:
            return ERROR
        except GreenletExit:
            self.died_in_a_handler.add(getcurrent().process)
            raise
        finally:
            self.running[claim.token] = self.now
        return answer

    def _take_time(self, run, name):
        if self.server.has_row_locks or not self.network.transaction:
            self.faults.strike(0.04)
            self.kernel.sleep(self.random.uniform(0, self._slowness if "b" in name else 0.001))
            self.faults.hang()

    def start_child(self, run, name, done):
        saga = self.definitions[self.plans.children[handler_of(name)].saga]
        return done, Spawn(saga, _input(f"{self._keys[run.id]}/{name}"))

    def priority_of(self, run):
        return self._priorities[self._keys[run.id].partition("/")[0]]

    # The record

    def note_write(self, change, process):
        """Returns what follows if it commits."""
        self.checks.write(change)
        self.claimants |= {each.token: process for each in change.effects.claims}
        return partial(self._note_commit, change, self.now)

    def _note_commit(self, change, written_at):
        run, effects = change.run, change.effects
        if was := self.runs.get(run.id):
            changed = {name: run.operations[name] for name in effects.changed}
            operations = was.operations | changed
            run = structs.replace(run, created_at=was.created_at, operations=operations)
        else:
            self._keys[run.id] = change.before.key
            run = structs.replace(run, created_at=written_at, due_at=written_at + run.due_at)
        self.record(run, effects)
        self.checks.commit(change, run, written_at)
        for token, (run_id, name) in list(self._owed.items()):
            attempt = run.operations[name].claim(token) if run_id == run.id else None
            if run_id == run.id and (attempt is None or attempt.reported):
                del self._owed[token]

    def _on_log(self, record):
        """The product logs an error that it did not expect, and goes on."""
        error = sys.exception()
        if record.levelno >= logging.ERROR and not hasattr(record, "event"):
            if not isinstance(error, SoftTimeLimitExceeded):
                violation = Violation(f"logged: {record.getMessage().splitlines()[0]}")
                violation.__cause__ = error
                self.kernel.fail(violation)


def _input(key, locks=(), tenant=0):
    return ValidInput(key, None, "{}", [], locks, tenant=tenant)
