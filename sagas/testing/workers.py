"""Drives the production executor in place of a pool, and does to an attempt what its fault says."""

import heapq
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from math import inf

from msgspec.structs import replace
from sqlalchemy import select

from sagas.core.errors import NotFound, Refused, SagaError
from sagas.core.events import Answer, Cancel, ClaimRequested, Outcome, Tick, Work
from sagas.core.plan import RECONCILE, handler_of, is_hook
from sagas.core.run import RunState
from sagas.core.stopping import deadline_of
from sagas.definition.calls import TASK_FAILED, describe
from sagas.runtime import coordinator, registry
from sagas.runtime.attempts import Job, job_in
from sagas.runtime.celery import in_place, service
from sagas.runtime.executor import Executor, Slot
from sagas.runtime.remote import commands, stubs
from sagas.runtime.remote.envelopes import Grant
from sagas.runtime.scheduler import Scheduler
from sagas.store.tables import runs
from sagas.store.work import Ready
from sagas.testing.faults import Fault, Injection
from sagas.testing.memory import MemoryEngine
from sagas.testing.stubs import Stubs

MAX_MOMENTS = 1_000_000
ROUNDING = 1e-5  # of a time that has been through the database
# A frozen attempt may make a second effect, which the engine can report but not prevent.
_EXPLORED = tuple(each for each in Fault if each is not Fault.FREEZE)
_INSTEAD = {
    Fault.REJECTED: Answer(Outcome.REJECTED, "injected"),
    Fault.TRY_AGAIN: Answer(Outcome.TRY_AGAIN, "injected"),
    Fault.ERROR_BEFORE: Answer(Outcome.UNKNOWN, "the request was lost", network_error=True),
}
_LOST_REPLY = Answer(Outcome.UNKNOWN, "the reply was lost", network_error=True)
_DUE = select(runs.c.id, runs.c.due_at).where(runs.c.due_at.is_not(None))


@dataclass(frozen=True)
class Point:
    """A place where something could have gone wrong, and what."""

    operation: str
    attempt: int
    faults: tuple[Fault, ...]


@dataclass(frozen=True)
class _Claimed:
    job: Job
    executor: Executor
    remote: tuple[Work, Grant] | None = None


class Workers:
    def __init__(self, engine: MemoryEngine) -> None:
        self._engine, self._memory, self._store = engine, engine.memory, engine.store
        self._scheduler, self._printed = Scheduler(engine), engine.printed
        self.stubs = Stubs(engine)
        self.injections: list[Injection] = []
        self.injected: list[tuple[int, float, Injection]] = []  # with its place in the journal
        self.used: set[Injection] = set()
        self.points: list[Point] = []
        self.reached: set[str] = set()  # task names
        self.errors: list[tuple[str, BaseException]] = []
        self._claimed: list[_Claimed] = []
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._frozen: list[Callable[[], object]] = []
        self._leases: dict[str, float] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._served: Counter[tuple[str, int]] = Counter()  # by task and tenant
        self._with_effect: set[tuple[str, str, int]] = set()
        self._numbers = count()

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time, next(self._numbers), action))

    def work(self, until: float = inf, enough: Callable[[], bool] = lambda: False) -> None:
        """Until that time, until `enough` holds between moments, or until nothing is left."""
        memory = self._memory
        for _ in range(MAX_MOMENTS):
            # All are claimed before any is called, as by a worker each.
            opens_at = memory.now + self._claim_all()
            if self._claimed:
                claimed, self._claimed = self._claimed, []
                for each in claimed:
                    self._perform(each)
                continue
            if enough():
                return
            due = (self._due_at(*row) for row in memory.execute(_DUE, {}))
            due_at, timer_at = min([*due, opens_at]), self._timers[0][0] if self._timers else inf
            if min(due_at, timer_at) == inf and self._frozen:
                self._frozen.pop(0)()
            elif min(due_at, timer_at) == inf or min(due_at, timer_at) > until + ROUNDING:
                return
            elif timer_at <= due_at:
                memory.now = max(memory.now, timer_at)
                heapq.heappop(self._timers)[2]()
            else:
                memory.now = max(memory.now, due_at + ROUNDING / 10)
                waiting = {work.task for work in self._engine.ready.values()}
                coordinator.fire_due(self._engine, lambda _: Tick(self._leases, held_back=waiting))  # noqa: B023
        raise SagaError(f"the sandbox still has work after {MAX_MOMENTS:,} cycles")

    def visit(self, run: RunState, operation: str, offered: tuple[Fault, ...]) -> set[Fault]:
        """Records a point, and returns the faults that are meant for it."""
        label = self.label(run, operation)
        self._counts[run.id, label] = number = self._counts[run.id, label] + 1
        self.points.append(Point(label, number, offered))
        meant = [
            each
            for each in self.injections
            if each.operation == label and each.attempt in (None, number)
        ]
        self.used.update(meant)
        for each in meant:
            self.injected.append(
                (len(self._engine.journal), self._memory.now, each._replace(attempt=number))
            )
        faults = {each.fault for each in meant}
        if Fault.CANCEL in faults:
            while run.progress.parent:
                run = self._engine.runs[run.progress.parent.run_id]
            with suppress(Refused):
                self._engine.apply(run.id, Cancel("injected"))
        return faults

    def label(self, run: RunState, operation: str) -> str:
        """An operation of a child run is `<the parent's step>/<its own name>`."""
        if parent := run.progress.parent:
            return f"{self.label(self._engine.runs[parent.run_id], parent.operation)}/{operation}"
        return operation

    def _due_at(self, run_id: str, stored: float) -> float:
        """Only its deadline moves a run that waits for a pause or a limit."""
        live = (run := self._engine.runs[run_id]).live()
        if not (live and all(each.queued for each in live)):
            return stored
        return deadline_of(replace(run, created_at=self._engine.started_at[run_id]))

    def _claim_all(self) -> float:
        """As far as pauses and limits allow. Returns the seconds until a limit allows more."""
        engine, opens_in = self._engine, inf
        paused = self._store.limits.paused() if engine.ready else {}
        for work in self._in_order():
            info = engine.task(work.task)
            if work.task in paused or work.id not in engine.ready or info is None:
                continue
            if info.policy.limited and not work.lookup:
                if not (room := self._store.limits.room(work.task, info.policy)).claims:
                    opens_in = min(opens_in, room.opens_in)
                    continue
            try:
                self._claim(work)
            except NotFound:
                if self._store.reads.state(work.run_id, self._memory.execute):
                    raise
                del engine.ready[work.id]  # it was started in a transaction that rolled back
        return opens_in

    def _in_order(self) -> list[Work]:
        """By priority, with tenants taking turns."""
        places, turns = self._served.copy(), {}
        for work in self._engine.ready.values():
            places[work.task, work.tenant] += 1
            turns[work.id] = work.priority, work.tenant and places[work.task, work.tenant]
        return sorted(self._engine.ready.values(), key=lambda work: turns[work.id])

    def _claim(self, work: Work) -> None:
        engine = self._engine
        self._served[work.task, work.tenant] += 1
        executor = Executor(engine, self._scheduler, Slot([work.queue]))
        if not work.remote:
            ready = Ready(engine.load(work.run_id), work.task, work.operation, work.number)
            self._hold(executor.advance([], ready), executor)
            return
        is_stubbed = self.stubs.has(work.saga, work.operation)
        guarded = not is_stubbed and bool(_participant(work).barrier) and not work.lookup
        token = f"{next(self._numbers):016x}"
        asked = ClaimRequested(work.operation, work.lookup, work.number, token, 0, guarded)
        if grant := stubs.grant_in(engine, engine.apply(work.run_id, asked).after.run, token):
            job = job_in(engine.load(work.run_id), token)
            self._hold([job] if job else [], executor, (work, grant))

    def _hold(
        self, jobs: list[Job], executor: Executor, remote: tuple[Work, Grant] | None = None
    ) -> None:
        for job in jobs:
            self._leases[job.claim.token] = job.claim.deadline + 1e9
            self._claimed.append(_Claimed(job, executor, remote))

    def _offered(self, job: Job) -> tuple[Fault, ...]:
        placed = self._engine.sagas[job.run.plan.saga].operations[handler_of(job.operation)]
        faults: tuple[Fault, ...] = _EXPLORED
        if not placed.operation.is_users:
            faults = (Fault.CRASH_BEFORE, Fault.CANCEL)
        elif job.lookup:
            faults = (Fault.ERROR_BEFORE, Fault.CRASH_BEFORE, Fault.TIMEOUT, Fault.CANCEL)
        elif (job.run.id, job.operation, job.claim.key) in self._with_effect:
            faults = faults[1:]  # a provider checks the key before it rejects
        return faults[:-1] if is_hook(job.operation) else faults

    def _perform(self, claimed: _Claimed) -> None:
        job, claim = claimed.job, claimed.job.claim
        faults = self.visit(job.run, job.operation + RECONCILE * job.lookup, self._offered(job))
        settle = job.run.plan.policy(job.operation).settle
        unreported = bool(faults & {Fault.ERROR_AFTER, Fault.CRASH_AFTER})

        def report(answer: Answer | None) -> None:
            self._leases.pop(claim.token, None)
            if answer:
                self._hold(claimed.executor.advance([(job, answer)], claim=False), claimed.executor)

        def land_late() -> None:
            answer = self._call(claimed, unreported, late=True)
            self.at(claim.deadline + settle + 2, lambda: report(answer))

        if Fault.DUPLICATE in faults:
            again = ClaimRequested(job.operation, job.lookup, claim.number, "a second worker", 10)
            self._engine.apply(job.run.id, again)
        if faults & {Fault.CRASH_BEFORE, Fault.CRASH_AFTER, Fault.FREEZE}:
            del self._leases[claim.token]
        if instead := faults & _INSTEAD.keys():
            report(_INSTEAD[min(instead)])
        elif Fault.FREEZE in faults:
            self._frozen.append(lambda: report(self._call(claimed, unreported, late=True)))
        elif Fault.TIMEOUT in faults:
            self.at(claim.deadline + min(1, settle / 2) + 1e-3, land_late)
        elif Fault.CRASH_BEFORE not in faults:
            answer = self._call(claimed, unreported)
            if Fault.CRASH_AFTER not in faults:
                report(_LOST_REPLY if unreported else answer)

    def _call(self, claimed: _Claimed, unreported: bool, late: bool = False) -> Answer | None:
        """None for an atomic operation whose success is stored already."""
        job, framework = claimed.job, self._engine.framework
        following: list[Job] | None = None
        if late:  # its worker had found it in time, and only then was held up
            job = replace(job, is_entered=True)
        answer = TASK_FAILED

        def perform() -> Answer:
            nonlocal answer, following
            if self.stubs.has(job.run.plan.saga, job.operation):
                had_effect = (job.run.id, job.operation, job.claim.key) in self._with_effect
                answer = self.stubs.call(job, had_effect)
            elif claimed.remote:
                answer = self._call_service(job, *claimed.remote)
            else:
                step = job.run.plan.action(job.operation)
                framework.only_starts_a_child = bool(step and step.child)
                framework.loses_its_commit = unreported
                answer, following = claimed.executor.call(job)
            return answer

        self._as_task(job, perform)
        if answer.error and answer.error not in self._printed:
            self._printed.add(answer.error)
            print(f"{self.label(job.run, job.operation)} raised:\n{answer.error}")
        if job.call:
            self.reached.add(job.task)
            if job.call.error:
                self.errors.append((self.label(job.run, job.operation), job.call.error))
        if answer.outcome in (Outcome.DONE, Outcome.ACCEPTED, Outcome.UNKNOWN):
            if not job.atomic and not job.lookup:
                self._with_effect.add((job.run.id, job.operation, job.claim.key))
        self._hold(following or [], claimed.executor)
        return answer if following is None else None

    def _as_task(self, job: Job, perform: Callable[[], Answer]) -> None:
        """With Celery's signals. An error of the kit's own reaches the test, and not the task."""
        app, errors = self._engine.app, list[Exception]()

        def guarded() -> Answer:
            try:
                return perform()
            except Exception as error:
                errors.append(error)
                return Answer(Outcome.HANDED_BACK)

        if job.task not in app.tasks:
            app.task(in_place.body, name=job.task, shared=False, lazy=False, **in_place.OPTIONS)
        in_place.run_job(app.tasks[job.task], job, guarded)
        for error in errors:
            raise error

    def _call_service(self, job: Job, work: Work, grant: Grant) -> Answer:
        engine, served, framework = self._engine, _participant(work), registry.framework()
        try:
            command = commands.command_for(engine, job.snapshot, work)
            job.call = service.bound(engine.settings.services, served.participant, command, grant)
        except Exception as error:
            return Answer(Outcome.UNBOUND, describe(error))
        with framework.around_handler():
            barrier = None if work.lookup else served.barrier
            answer = service.call_participant(job.call, barrier, grant, engine.framework)
        return stubs.reported(engine, command.address, answer)


def _participant(work: Work) -> service.Served:
    if work.remote not in service.served:
        raise NotFound(
            f"{work.remote} has no participant in this process; import its module, or declare "
            "a fake with @sagas.participant, or stub the step"
        )
    return service.served[work.remote]
