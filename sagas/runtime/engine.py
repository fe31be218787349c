"""One Celery app's connection to its runs: load, decide, commit, then publish."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import RLock
from time import monotonic

from celery import Celery

from sagas.core import keys
from sagas.core.cached import cached_property
from sagas.core.decide import decide
from sagas.core.errors import NotFound
from sagas.core.events import Effects, Event, Message
from sagas.core.plan import Plan
from sagas.core.state import RunState
from sagas.definition.blueprint import Blueprint
from sagas.runtime.leases import Lease
from sagas.runtime.logs import log_transitions
from sagas.runtime.publisher import Publisher
from sagas.runtime.settings import Settings, read_settings
from sagas.store import schema
from sagas.store.commits import Change, Commits
from sagas.store.database import UNAVAILABLE, Database, Execute
from sagas.store.liveness import Liveness
from sagas.store.outbox import Outbox
from sagas.store.reads import Reads, Snapshot
from sagas.store.records import PlanRecord

Decision = Callable[[RunState, float], tuple[RunState, Effects]]


class Store:
    """The saga database, once its schema has been checked."""

    def __init__(self, database: Database, settings: Settings, deployed: Callable[[Plan], Plan]):
        self.reads = Reads(database, deployed)
        self.commits = Commits(database, settings.resend_after)
        self.outbox = Outbox(database, settings.resend_after, settings.sweep_interval)
        self.liveness = Liveness(database)


class Engine:
    """Reads nothing until it is used, so the app may be configured after `install`."""

    _publisher: Publisher | None
    _lease: Lease | None

    def __init__(self, app: Celery, embedded: Path | None, sagas: dict[str, Blueprint]) -> None:
        self.app, self.embedded, self.sagas = app, embedded, sagas
        self.app_name: str | None = None  # as given to -A, where that is known
        self._plans: dict[Blueprint, PlanRecord] = {}
        self._deployed: dict[tuple[int, Blueprint], Plan] = {}
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.app, self.embedded)

    @cached_property
    def database(self) -> Database:
        return Database(self.settings.database_url)

    @cached_property
    def store(self) -> Store:
        schema.check(self.database, self.command("migrate"))
        return Store(self.database, self.settings, self._under_deployed_code)

    @property
    def publisher(self) -> Publisher:
        with self._lock:
            self._publisher = self._publisher or Publisher(self.app)
            return self._publisher

    @property
    def lease(self) -> Lease:
        liveness = self.store.liveness
        with self._lock:
            self._lease = self._lease or Lease(liveness, self.settings.lease)
            return self._lease

    def command(self, words: str) -> str:
        """The command line that a message tells the user to run."""
        modules = (
            name
            for name, module in sorted(sys.modules.copy().items())
            if name != "__main__" and getattr(module, "__dict__", {}).get("app") is self.app
        )
        return f"sagas -A {self.app_name or next(modules, '<module>')} {words}"

    def migrate(self) -> bool:
        return schema.migrate(self.database, self.command("migrate"))

    def plan(self, saga: Blueprint) -> PlanRecord:
        """The plan that a new run would get. From here on the saga cannot change."""
        if saga not in self._plans:
            saga.freeze()
            plan = saga.plan()
            policies = {
                name: replace(each, queue=each.queue or self.route(keys.task_name(saga.name, name)))
                for name, each in plan.policies.items()
            }
            for policy in policies.values():
                self.declare(policy.queue)
            self._plans[saga] = PlanRecord(replace(plan, policies=policies))
        return self._plans[saga]

    def route(self, task: str) -> str:
        return str(self.app.amqp.router.route({}, task)["queue"].name)

    def declare(self, queue: str) -> None:
        """Naming a queue in a saga declares it, even where Celery creates no missing ones."""
        if queue not in self.app.amqp.queues:
            self.app.amqp.queues.add(self.app.amqp.queues.new_missing(queue))

    def load(self, run_id: str, execute: Execute | None = None) -> Snapshot:
        for snapshot in self.store.reads.load([run_id], execute):
            return snapshot
        raise NotFound(f"there is no run {run_id}")

    def apply(self, run_id: str, event: Event) -> Snapshot:
        snapshot, effects = self.commit(run_id, lambda run, now: decide(run, event, now))
        self.announce([(snapshot.run, effects, snapshot.now)])
        return snapshot

    def commit(
        self,
        run_id: str,
        decision: Decision,
        known: Snapshot | None = None,
        execute: Execute | None = None,
    ) -> tuple[Snapshot, Effects]:
        """Decides again until the run stays still long enough. `known` saves the first read."""
        while True:
            before = known or self.load(run_id, execute)
            now = before.clock() if known else before.now
            run, effects = decision(before.run, now)
            if effects:
                read_at, change = monotonic(), Change(run, effects, before.version, now)
                for at in self.store.commits.save([change], execute, bool(known)).values():
                    version = before.version + 1
                    return Snapshot(
                        run, version, before.key, before.input, at, at, read_at
                    ), effects
            elif not known:
                return before, effects
            known = None

    def announce(self, committed: Sequence[tuple[RunState, Effects, float]]) -> None:
        for run, effects, _ in committed:
            log_transitions(run, effects)
        self.publish([(message, at) for _, effects, at in committed for message in effects.send])

    def publish(self, messages: Sequence[tuple[Message, float]]) -> None:
        for queue in {message.queue for message, _ in messages}:
            self.declare(queue)
        if messages and (lost := self.publisher.send(messages)):
            with suppress(*UNAVAILABLE):  # unmarked, they are still found, only later
                self.store.outbox.mark_unsent([message.id for message in lost])

    def _under_deployed_code(self, stored: Plan) -> Plan:
        saga = self.sagas.get(stored.saga)
        if saga is None:
            return stored
        # The store keeps each plan that it has read, so its id is not reused.
        if (id(stored), saga) not in self._deployed:
            self._deployed[id(stored), saga] = stored.under(self.plan(saga).plan)
        return self._deployed[id(stored), saga]

    def _forget_threads(self) -> None:
        self._lock = RLock()
        self._publisher = self._lease = None
