"""One Celery app's connection to its runs: load, decide, commit, then publish."""

import atexit
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from secrets import randbits
from threading import RLock
from time import monotonic, time_ns
from typing import cast
from uuid import UUID
from weakref import WeakSet

from celery import Celery, Task, signals

from sagas.core import keys
from sagas.core.cached import cached_property
from sagas.core.decide import Decision, deciding
from sagas.core.errors import NotFound, Refused
from sagas.core.events import Effects, Event, Message
from sagas.core.plan import Plan, handler_of
from sagas.core.state import RunState
from sagas.definition.blueprint import Blueprint
from sagas.runtime import gating, letters
from sagas.runtime.awaiting import AwaitingCommit
from sagas.runtime.dispatch import Dispatcher, Stamped
from sagas.runtime.framework import Framework
from sagas.runtime.leases import Lease
from sagas.runtime.links import Committed, Link
from sagas.runtime.logs import log_transitions
from sagas.runtime.pace import Pace
from sagas.runtime.publisher import Publisher
from sagas.runtime.settings import Settings, read_settings
from sagas.runtime.stores import Store
from sagas.store import schema
from sagas.store.commits import Change
from sagas.store.database import UNAVAILABLE, Database, Execute
from sagas.store.reads import Snapshot
from sagas.store.records import PlanRecord
from sagas.store.together import Together


class Engine:
    """Reads nothing until it is used, so the app may be configured after `install`."""

    _dispatcher: Dispatcher | None
    _publisher: Publisher | None
    _broadcaster: Publisher | None
    _lease: Lease | None

    def __init__(
        self, app: Celery, embedded: Path | None, sagas: dict[str, Blueprint], framework: Framework
    ) -> None:
        self.app, self.embedded, self.sagas, self.framework = app, embedded, sagas, framework
        self.program: str | None = None  # how the command line was called, if it was
        self._plans: dict[Blueprint, PlanRecord] = {}
        self._deployed: dict[tuple[int, Blueprint], tuple[Plan, Plan]] = {}
        self._store: Store | None = None
        self.handler_pace = Pace()
        self.turn_pace = Pace()  # of a task together with those that follow it in place
        self._forget_threads()
        _engines.add(self)

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.app, self.embedded, self.framework)

    @cached_property
    def tasks(self) -> Mapping[str, Task]:
        """The app's own attribute takes a lock, for which threads would queue at every step."""
        return cast(Mapping[str, Task], self.app.tasks)

    @property
    def database(self) -> Database:
        return self._unchecked_store().database

    @property
    def store(self) -> Store:
        store = self._unchecked_store()
        if not store.checked:
            schema.check(store.database, self.command("migrate"))
            store.checked = True
        return store

    def check_schema(self) -> None:
        self.store  # noqa: B018

    @property
    def publisher(self) -> Publisher:
        with self._lock:
            self._publisher = self._publisher or Publisher(self.app)
            return self._publisher

    @property
    def broadcaster(self) -> Publisher:
        """For lifecycle events, which the outbox forgets once the broker has them."""
        with self._lock:
            self._broadcaster = self._broadcaster or Publisher(self.app, confirms=True)
            return self._broadcaster

    @property
    def lease(self) -> Lease:
        store = self.store
        with self._lock:
            self._lease = self._lease or Lease(store.liveness, store.tallies, self.settings.lease)
            return self._lease

    def new_run_id(self) -> str:
        """A version 7 UUID: ids that begin with their time keep the indexes compact."""
        milliseconds, rest = divmod(time_ns(), 1_000_000)
        fraction = rest * 4096 // 1_000_000
        return str(UUID(int=milliseconds << 80 | 7 << 76 | fraction << 64 | 2 << 62 | randbits(62)))

    def hasten(self, run_id: str, seconds: float) -> None:
        """Before a caller waits for a run. Only the test kit can make time pass."""

    def own_link(self) -> Link:
        return Link(self)

    def command(self, words: str) -> str:
        return f"{self.program} {words}" if self.program else self.framework.command(self, words)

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
                if not policy.remote:
                    self.declare(policy.queue)
            self._plans[saga] = PlanRecord(replace(plan, policies=policies))
        return self._plans[saga]

    def definition(self, run: RunState, operation: str | None = None) -> Blueprint:
        """The code for a run, and for the result of one of its operations."""
        saga = self.sagas.get(run.plan.saga)
        if saga is None:
            raise NotFound(
                f"the saga {run.plan.saga} is not defined in this process; import it first"
            )
        if operation and (step := run.plan.action(operation)) and step.name not in saga.steps:
            raise Refused(
                f"the step {step.name} is not defined in this process; import it or, if it has "
                "been removed, retire it instead"
            )
        return saga

    def has_handler(self, saga: str, operation: str, lookup: bool) -> bool:
        placed = saga in self.sagas and self.sagas[saga].operations.get(handler_of(operation))
        return bool(placed and (placed.operation.reconciler or not lookup))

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

    def apply(
        self, run_id: str, event: Event, link: Link | None = None, saga: str | None = None
    ) -> tuple[Snapshot, Effects]:
        link = link or self.own_link()
        with link.writing(several=False) as execute:
            unsent = not link.hears_of_commit
            snapshot, effects = self.commit(
                run_id, deciding(event, saga), execute=execute, unsent=unsent
            )
        link.after_commit([Committed.of(snapshot, effects)])
        return snapshot, effects

    def commit(
        self,
        run_id: str,
        decision: Decision,
        known: Snapshot | None = None,
        execute: Execute | None = None,
        unsent: bool = False,
        if_paused: Decision | None = None,
    ) -> tuple[Snapshot, Effects]:
        """Decides again until the run stays still long enough. `known` saves the first read.

        A claim that is forbidden is held back, unless there is another decision to make instead.
        """
        store, shares = self.store, execute is None and not unsent
        while True:
            before = known or (shares and self._load_together(run_id)) or self.load(run_id, execute)
            now = before.clock() if known else before.now
            run, effects = decision(before.run, now)
            if not effects and not known:
                return before, effects
            if effects:
                read_at, claim = monotonic(), effects.claims
                change = Change(run, effects, before.version, now, estimated=bool(known))
                if claim and claim.policy.limited:
                    try:
                        at = gating.save_within_limits(self, change, claim).get(run_id)
                    except gating.HeldBack:
                        return before, Effects()
                elif shares:
                    at = self._save_together(change)
                else:
                    at = store.commits.save([change], execute, unsent).get(run_id)
                if at is not None:
                    return before.followed_by(run, at, read_at), effects
                if claim and claim.task in store.gates.paused(execute):
                    if if_paused is None:
                        store.outbox.hold_back(claim.message_id, claim.task)
                        return before, Effects()
                    decision = if_paused
            known, shares = None, False

    def commit_together(
        self, decisions: Sequence[tuple[Snapshot, Decision]]
    ) -> dict[str, tuple[Snapshot, Effects]]:
        """One statement, and one try, for runs that differ. The rest are left to `commit`."""
        changes = {}
        for before, decision in decisions:
            run, effects = decision(before.run, now := before.clock())
            if effects:
                changes[run.id] = Change(run, effects, before.version, now, estimated=True)
        read_at = monotonic()
        saved = self.store.commits.save(list(changes.values())) if changes else {}
        return {
            run_id: (before.followed_by(changes[run_id].run, at, read_at), changes[run_id].effects)
            for before, _ in decisions
            if (at := saved.get(run_id := before.run.id)) is not None
        }

    def announce(self, committed: Sequence[Committed], execute: Execute | None = None) -> None:
        """What follows a commit."""
        self.send(committed, execute)
        if mail := [letter for each in committed for letter in each.effects.letters]:
            self._courier.deliver(mail)
            if self.framework.under_test:  # whose database may be dropped next
                self._courier.finish()

    def send(self, committed: Sequence[Committed], execute: Execute | None = None) -> None:
        for run, effects, _ in committed:
            log_transitions(run, effects)
            if self._lease:  # only workers end attempts
                self._lease.tally(run, effects)
        messages = [(message, at) for _, effects, at in committed for message in effects.send]
        self.publish(messages, execute)

    def publish(
        self, messages: Sequence[Stamped], execute: Execute | None = None, most: int | None = None
    ) -> None:
        """With `most`, they go at once, in batches of that size."""
        if messages:
            with self._lock:
                dispatcher = self._dispatcher = self._dispatcher or Dispatcher(self)
            dispatcher.publish(messages, execute, most)

    def pass_on(self, messages: Sequence[Message], most: int) -> None:
        """To the back of their queue, with a new time so that they are not taken for lost."""
        if messages:
            with suppress(*UNAVAILABLE):  # then the sweep does take them for lost
                self.publish(self.store.outbox.take_again(messages), most=most)

    def flush(self) -> None:
        """Before a process ends. What it left behind would wait for the sweep."""
        self._courier.finish()
        if self._dispatcher:
            self._dispatcher.flush()

    def _unchecked_store(self) -> Store:
        # Asked each time: a test runner moves the project to another database after start-up.
        url = self.framework.database_url(self.settings.database_url) or self.settings.fallback_url
        store = self._store
        if store is None or store.url != url:
            connecting = self.framework.connecting(url)
            store = self._store = Store(url, connecting, self.settings, self._under_deployed_code)
            if self.framework.under_test:
                store.database.keep_no_connections()
        return store

    def _under_deployed_code(self, stored: Plan) -> Plan:
        saga = self.sagas.get(stored.saga)
        if saga is None:
            return stored
        if (id(stored), saga) not in self._deployed:  # kept beside it, so its id is not reused
            self._deployed[id(stored), saga] = stored, stored.under(self.plan(saga).plan)
        return self._deployed[id(stored), saga][1]

    def _forget_threads(self) -> None:
        self._lock = RLock()
        self.awaiting_commit = AwaitingCommit(self)
        self._courier = letters.Courier(self)
        self._load_together = Together[str, Snapshot](lambda ids: self.store.reads.load_apart(ids))
        self._save_together = Together[Change, float](
            lambda each: self.store.commits.save_apart(each)
        )
        self._dispatcher = self._publisher = self._broadcaster = self._lease = None


_engines: WeakSet[Engine] = WeakSet()
os.register_at_fork(after_in_child=lambda: [each._forget_threads() for each in _engines])  # type: ignore[func-returns-value]


def _flush_all(**_: object) -> None:
    for engine in list(_engines):
        engine.flush()


atexit.register(_flush_all)
signals.worker_process_shutdown.connect(_flush_all)  # a pool process skips `atexit`
