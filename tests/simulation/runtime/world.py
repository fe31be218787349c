"""One seed: a cluster takes runs while things go wrong, then recovers, and then is repaired."""

import logging
import sys
from functools import partial
from itertools import count
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import get_ident

import pytest
from billiard.exceptions import SoftTimeLimitExceeded
from msgspec import structs

from sagas.core.plan import handler_of
from sagas.definition.waits import Spawn
from sagas.runtime import attempts, logs
from sagas.runtime.engine import Committed
from sagas.store.changes import Change
from tests.simulation import judge, operators
from tests.simulation.plans import SETTLE
from tests.simulation.providers import Violation
from tests.simulation.runtime import cluster, patches
from tests.simulation.runtime.checks import MAX_DELAY, MAX_TO_REST, Checks
from tests.simulation.runtime.clients import TROUBLED_SECONDS, Clients, input_for
from tests.simulation.runtime.definitions import Definition, LocalPlans
from tests.simulation.runtime.faults import Faults
from tests.simulation.runtime.handlers import Handlers
from tests.simulation.runtime.kernel import START, Kernel
from tests.simulation.runtime.network import Network
from tests.simulation.scenario import Scenario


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
        self.pools = self.random.choices(cluster.POOLS, k=self.random.randint(1, 2))
        self.handlers, self.provider_timers, self.seconds_to_rest = Handlers(self), 0, 0
        self.claimants, self._keys = {}, {}  # each token's process, and each run's key

    @property
    def now(self):
        return self.kernel.now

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
            self.folder, self._real_thread = Path(folder), get_ident()
            self.server.reset(dead_entries=self.random.choice([0, 5000, 100_000]))
            self.network = Network(self, self.server, patch)
            patches.install(self.kernel, patch)
            cluster.install(patch)
            patch.setattr(attempts, "bound_call", self.handlers.bind)
            patch.setattr(logs.logger, "handle", self._on_log)
            self.kernel.run(self.supervisor.spawn(self._direct))

    def _direct(self):
        random, sleep = self.random, self.kernel.sleep
        self.workers = [cluster.Worker(self, *each) for each in zip("AB", self.pools, strict=False)]
        self.clients = Clients(self)
        if random.random() < 0.5:
            self.supervisor.spawn(cluster.beat, self)
        if random.random() < 0.3:
            cluster.keep_busy(self)
        self.log(f"faults: {', '.join(self.faults.kinds)}")
        self.clients.send()
        for _ in range(TROUBLED_SECONDS):
            sleep(1)
            self.faults.disturb()
            for program in (operators.meddle, operators.signal):
                if self.runs and self.faults.happens("operators", 0.3):
                    self.spawn(program, self)
        self.troubled = False
        sleep(max(0, self.faults.over_at - self.now))
        for client in self.clients.threads:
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
            if self.checks.is_at_rest() and all(each.dead for each in self.clients.threads):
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

    # What `operators` and webhooks call. As in the core mode, their programs are generators.

    def spawn(self, program, *arguments):
        self.clients.after(
            0, self.clients.request, lambda engine: list(program(engine, *arguments))
        )

    def apply(self, engine, run_id, event):
        yield self.clients.unless_refused(lambda engine: engine.apply(run_id, event), engine)

    def commit(self, engine, run_id, decision):
        before, store = engine.load(run_id), engine.store
        made = store.reads.with_items(before.run, partial(decision, before.run, before.now))
        if at := store.commits.save(change := Change(before, *made, before.now)):
            yield engine.announce([Committed(change.after(at, before.read_at), change.effects)])

    def start_child(self, run, name, done):
        saga = self.definitions[self.plans.children[handler_of(name)].saga]
        return done, Spawn(saga, input_for(f"{self._keys[run.id]}/{name}"))

    def priority_of(self, run):
        return self.clients.priorities[self._keys[run.id].partition("/")[0]]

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
        self.handlers.note_commit(run)

    def _on_log(self, record):
        """The product logs an error that it did not expect, and goes on."""
        if get_ident() != self._real_thread:
            return  # from a real thread that an earlier test left behind
        error = sys.exception()
        if record.levelno >= logging.ERROR and not hasattr(record, "event"):
            if not isinstance(error, SoftTimeLimitExceeded):
                violation = Violation(f"logged: {record.getMessage().splitlines()[0]}")
                violation.__cause__ = error
                self.kernel.fail(violation)
