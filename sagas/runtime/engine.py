"""One Celery app's connection to its runs: load, decide, commit, and tell of the commit."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from secrets import randbits
from time import time, time_ns
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from celery import Celery

from sagas.core import keys
from sagas.core.cached import cached_property
from sagas.core.decide import decide
from sagas.core.errors import ConfigurationError, NotFound, Refused, SchemaError
from sagas.core.events import ClaimRequested, Effects, Event, Offer
from sagas.core.plan import Plan, Policy, action_of
from sagas.core.run import RunState
from sagas.core.state import Record
from sagas.definition.blueprint import Blueprint
from sagas.definition.celery_tasks import ExistingTask
from sagas.definition.steps import Operation
from sagas.runtime.broker import Broker
from sagas.runtime.group_commit import GroupCommit
from sagas.runtime.heartbeat import Heartbeat
from sagas.runtime.logs import log_transitions
from sagas.runtime.messages import Wakeup
from sagas.runtime.settings import Project, Settings, read_settings
from sagas.runtime.threads import PerProcess
from sagas.store import schema
from sagas.store.changes import Change, NewRun
from sagas.store.database import Database, Execute
from sagas.store.reads import Snapshot
from sagas.store.records import PlanRecord
from sagas.store.store import Store


class Proposal(Record):
    event: Event
    offer: Offer | None = None


class Committed(NamedTuple):
    after: Snapshot
    effects: Effects


class TaskInfo(NamedTuple):
    """A handler that this process has, or the stub of a remote one."""

    saga: str
    policy: Policy
    lookup: bool
    urgent: bool  # it undoes or establishes something, and goes before other work
    is_async: bool
    existing: ExistingTask | None  # the project's task, if the handler is one

    @property
    def can_share_a_loop(self) -> bool:
        return self.is_async and not self.policy.atomic and not self.policy.remote


class Listener(Protocol):
    """Does what is left to do after a commit."""

    def follow(self, committed: Sequence[Committed], wait: bool) -> None: ...

    def follow_once_visible(self, committed: Sequence[Committed]) -> None: ...


class Decision:
    """What some events make of a run, to be stored in one commit."""

    def __init__(self, store: Store, before: Snapshot, execute: Execute | None = None) -> None:
        self._reads, self._execute = store.reads, execute
        self.before, self.run, self.effects = before, before.run, Effects()
        self.now = before.now + store.database.timer() - before.read_at  # which errs late
        self.proposals: list[Proposal] = []

    def tried(self, proposal: Proposal) -> tuple[RunState, Effects]:
        deciding = partial(decide, self.run, proposal.event, self.now, proposal.offer)
        return self._reads.with_items(self.run, deciding, self._execute)

    def add(self, proposal: Proposal, tried: tuple[RunState, Effects] | None = None) -> None:
        self.run, effects = tried or self.tried(proposal)
        if self.proposals:
            effects = self.effects.then(effects)
            find = self.run.operations.__getitem__
            effects.claims = tuple(e for e in effects.claims if find(e.operation).claim(e.token))
        self.effects = effects
        self.proposals.append(proposal)

    def change(self, estimated: bool = True) -> Change:
        return Change(self.before, self.run, self.effects, self.now, estimated)


class Engine:
    """Reads nothing until it is used, so the app may be configured after `install`."""

    listener: Listener

    def __init__(
        self, app: Celery, embedded: Path | None, sagas: dict[str, Blueprint], framework: Project
    ) -> None:
        self.app, self.embedded, self.sagas, self.framework = app, embedded, sagas, framework
        self.program: str | None = None  # how the command line was called, if it was
        self.broker = PerProcess(lambda: Broker(app))
        self.heartbeat = PerProcess(lambda: Heartbeat(self.store).start())  # only workers have one
        self.shared_starts = PerProcess(lambda: GroupCommit(self._create_together))
        self._plans: dict[Blueprint, PlanRecord] = {}
        self._tasks: dict[Blueprint, dict[str, TaskInfo]] = {}
        self._deployed: dict[tuple[int, Blueprint], tuple[Plan, Plan]] = {}
        self._stores: dict[str, Store] = {}

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.app, self.embedded, self.framework)

    @property
    def database(self) -> Database:
        return self._unchecked_store().database

    @property
    def store(self) -> Store:
        store = self._unchecked_store()
        if not store.checked:
            self.check_schema()
        return store

    def check_schema(self, again: bool = False) -> None:
        """While it is checked again, other threads go on."""
        store = self._unchecked_store()
        if again or not store.checked:
            try:
                schema.check(store.database, self.command("migrate"))
            except SchemaError:
                store.checked = False
                raise
            store.checked = True

    def migrate(self, progress: Callable[[str], object] = lambda _: None) -> bool:
        return schema.migrate(self.database, progress)

    def command(self, words: str) -> str:
        return f"{self.program} {words}" if self.program else self.framework.command(self, words)

    def new_run_id(self) -> str:
        """A version 7 UUID: ids that begin with their time keep the indexes compact."""
        milliseconds, rest = divmod(time_ns(), 1_000_000)
        fraction = rest * 4096 // 1_000_000
        return str(UUID(int=milliseconds << 80 | 7 << 76 | fraction << 64 | 2 << 62 | randbits(62)))

    def hasten(self, run_id: str, seconds: float) -> None:
        """Before a caller waits for a run. Only the test kit can make time pass."""

    def plan(self, saga: Blueprint) -> PlanRecord:
        """The plan that a new run would get. From here on the saga cannot change."""
        if saga not in self._plans:
            saga.freeze()
            plan = saga.plan()
            own = {name: each.operation.handler.task for name, each in saga.operations.items()}
            policies = {
                name: replace(
                    each,
                    queue=each.queue or self.route(keys.task_name(saga.name, name), own.get(name)),
                )
                for name, each in plan.policies.items()
            }
            for policy in policies.values():
                if not policy.remote:
                    self.declare(policy.queue)
            self._plans[saga] = PlanRecord(replace(plan, policies=policies))
        return self._plans[saga]

    def tasks_of(self, saga: Blueprint) -> dict[str, TaskInfo]:
        if saga not in self._tasks:
            found, plan = {}, self.plan(saga).plan
            for name, placed in saga.operations.items():
                for lookup, handler in enumerate(
                    placed.handlers() if placed.operation.is_task else ()
                ):
                    policy, urgent = plan.policies[name], bool(lookup) or name != action_of(name)
                    info = TaskInfo(
                        saga.name, policy, bool(lookup), urgent, handler.is_async, handler.task
                    )
                    found[keys.task_name(saga.name, name, info.lookup)] = info
            self._tasks[saga] = found
        return self._tasks[saga]

    def all_tasks(self) -> dict[str, TaskInfo]:
        sagas = list(self.sagas.values())
        return {name: info for saga in sagas for name, info in self.tasks_of(saga).items()}

    def task(self, name: str) -> TaskInfo | None:
        saga = self.sagas.get(keys.saga_of(name))
        return self.tasks_of(saga).get(name) if saga else None

    def runs_beside_the_pool(self, info: TaskInfo | None) -> bool:
        """Whether it is for the async worker."""
        return info is not None and info.can_share_a_loop and self.settings.async_concurrency > 1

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

    def names(self, run: RunState, operation: str | Operation[..., Any]) -> tuple[str, str]:
        """An operation's name in the run and in this code, given its handler or any name of it."""
        given = operation if isinstance(operation, str) else self.definition(run).name_of(operation)
        name, saga = run.plan.own_name(given), self.sagas.get(run.plan.saga)
        return name, saga.known_name(name, run.plan) if saga else name

    def sharing(self, task: str) -> tuple[str, ...]:
        """The tasks that are paused together with this one, and itself."""
        info = self.task(task)
        return info.policy.tasks if info and info.policy.tasks and not info.lookup else (task,)

    def spread_pauses(self) -> None:
        """Older code pauses only the name that it knows.

        That forbids claims under the new name too, but workers would keep asking for them.
        """
        if any(saga.aliases for saga in list(self.sagas.values())):
            for paused, pause in self.store.limits.paused().items():
                for task in set(self.sharing(paused)) - {paused}:
                    self.store.limits.pause(task, pause.reason, pause.by)

    def route(self, task: str, existing: ExistingTask | None = None) -> str:
        """One of the project's own tasks keeps the route that its name has."""
        route = self.app.amqp.router.route({}, name := existing.name if existing else task)
        if "queue" not in route:
            raise ConfigurationError(
                f"the route of {name} names no queue; add one, or give the step queue="
            )
        if existing:
            existing.check_route(route)
        return str(route["queue"].name)

    def declare(self, queue: str) -> None:
        """Naming a queue in a saga declares it, even where Celery creates no missing ones."""
        if queue not in self.app.amqp.queues:
            self.app.amqp.queues.add(self.app.amqp.queues.new_missing(queue))

    def load(
        self, run_id: str, execute: Execute | None = None, with_history: bool = False
    ) -> Snapshot:
        for snapshot in self.store.reads.load([run_id], execute, None, with_history).values():
            return snapshot
        raise NotFound(f"there is no run {run_id}")

    def apply(self, run_id: str, *events: Event, saga: str | None = None) -> Committed:
        committed = self.commit(run_id, [Proposal(each) for each in events], saga=saga)
        self.announce([committed])
        return committed

    def commit(
        self,
        run_id: str,
        proposals: Sequence[Proposal],
        known: Snapshot | None = None,
        execute: Execute | None = None,
        saga: str | None = None,
        patient: bool = True,
    ) -> Committed:
        """Decides again until the run stays still long enough. `known` saves the first read.

        A claim that a pause or a limit forbids is left out. With `saga`, a run of another is taken
        for missing.
        """
        store, refused_at = self.store, None
        while True:
            before = known or self.load(run_id, execute)
            if saga not in (None, before.run.plan.saga):
                raise NotFound(f"{saga} has no run {run_id}")
            if before.version == refused_at:
                others = (each for each in proposals if not isinstance(each.event, ClaimRequested))
                proposals = [Proposal(each.event) for each in others]
            decision = Decision(store, before, execute)
            for proposal in proposals:
                decision.add(proposal)
            if decision.effects:
                change, read_at = decision.change(estimated=bool(known)), store.database.timer()
                if (at := store.commits.save(change, execute, patient)) is not None:
                    return Committed(change.after(at, read_at), change.effects)
            elif not known:
                return Committed(before, decision.effects)
            known, refused_at = None, None if known else before.version

    def announce(self, committed: Sequence[Committed], wait: bool = True) -> None:
        """What follows a commit. With `wait`, the broker is given a second to take its messages."""
        self.record(committed)
        self.listener.follow(committed, wait)

    def wake(self, queue: str, task: str) -> None:
        """For work that was ready before. A worker that has the task would soon notice anyway."""
        if info := self.task(task):
            self.broker().send(
                [Wakeup(queue, task, info.policy.timeout).message(time())], wait=True
            )

    def record(self, committed: Sequence[Committed]) -> None:
        for after, effects in committed:
            log_transitions(after.run, effects)
            if self.heartbeat.made:
                self.heartbeat.made.count(after.run, effects)

    def under_deployed_code(self, stored: Plan) -> Plan:
        saga = self.sagas.get(stored.saga)
        if saga is None:
            return stored
        if (id(stored), saga) not in self._deployed:  # kept beside it, so its id is not reused
            self._deployed[id(stored), saga] = stored, stored.under(self.plan(saga).plan)
        return self._deployed[id(stored), saga][1]

    def _create_together(
        self, asked: list[tuple[PlanRecord, Sequence[NewRun]]]
    ) -> list[dict[str, float]]:
        written: dict[str, float] = {}
        for plan in {plan.id: plan for plan, _ in asked}.values():
            new = [each for own, some in asked if own.id == plan.id for each in some]
            # In order of key, so that two statements that overlap cannot deadlock.
            new.sort(key=lambda each: each.change.before.key)
            written |= self.store.commits.create(plan, new, self.database.execute, patient=False)
        return [written] * len(asked)

    def _unchecked_store(self) -> Store:
        # Asked each time: a test runner moves the project to another database after start-up.
        url = self.framework.database_url(self.settings.database_url) or self.settings.fallback_url
        if url not in self._stores:
            database = Database(url, self.framework.connecting(url), self.settings.lease)
            if self.framework.under_test:
                database.keep_no_connections()
            self._stores.setdefault(url, Store(database, self.under_deployed_code))
        return self._stores[url]
