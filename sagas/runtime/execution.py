"""One run in a worker's hands: claim, call, report, and go on in place while that is allowed."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from celery.exceptions import SoftTimeLimitExceeded

from sagas.core import keys
from sagas.core.decide import Decision, deciding, ending, held
from sagas.core.events import Answer, Effects, Finding, Message, Offer, Outcome, Report, Take
from sagas.core.state import Attempt, Claim, Parent, RunState, Standing
from sagas.definition.calls import Call, bound_call, describe
from sagas.runtime import tracing
from sagas.runtime.engine import Engine
from sagas.runtime.framework import Atomic, RollBack
from sagas.runtime.host import Host, Leftover
from sagas.runtime.links import Committed, Inside, Link
from sagas.runtime.logs import log_error, logger
from sagas.runtime.starting import start_child
from sagas.store.database import UNAVAILABLE
from sagas.store.reads import Snapshot

IN_PLACE_SECONDS = 1  # then the queue's other messages get their turn


@dataclass(slots=True)
class Job:
    """A claim that this process holds."""

    snapshot: Snapshot
    operation: str
    claim: Claim

    @property
    def lookup(self) -> bool:
        return not isinstance(self.claim, Attempt)

    @property
    def task(self) -> str:
        return keys.task_name(self.snapshot.run.plan.saga, self.operation, self.lookup)


def job_in(snapshot: Snapshot, token: str) -> Job | None:
    found = held(snapshot.run, token)
    return Job(snapshot, *found) if found else None


def call_atomically(call: Call, atomic: Atomic, place: Parent, link: Link) -> Answer:
    """Unless it is done, the caller must roll back."""
    answer = atomic.call(call)
    if call.spawn:
        return start_child(call.spawn, place, link)
    if answer.outcome is Outcome.ACCEPTED:
        return Answer(Outcome.UNBOUND, "it is atomic, and returned Accepted")
    return answer


@dataclass(frozen=True)
class Received:
    """A broker message, as the worker got it."""

    task_id: str
    hostname: str
    host: Host
    sent_at: float
    ends_at: float  # when its time limit ends this process, on the monotonic clock


class Delivery:
    """One turn under a broker message: its queue, and the claims made in it."""

    def __init__(self, engine: Engine, received: Received, queue: str = "") -> None:
        self.engine, self.received, self.host, self.queue = engine, received, received.host, queue
        self._lease = engine.lease
        self._began = monotonic()
        self._tokens: list[str] = []

    def take(self, message: Message, known: Snapshot | None = None) -> Job | None:
        token = self.new_token()
        taking = self.taking(message, token)

        def decision(run: RunState, now: float) -> tuple[RunState, Effects]:
            if (operation := run.operations.get(message.operation)) and operation.queued:
                self.queue = operation.queued.queue
            return taking(run, now)

        if job := self.store(decision, known, Leftover(message.run_id, token)):
            self.reached(job)
        return job

    def reached(self, job: Job) -> None:
        self._lease.reach(self.queue, min(self.received.sent_at, job.snapshot.now))

    def perform(self, job: Job) -> tuple[Outcome, Job | None]:
        """Returns what came of the job, and the next one if the same commit claimed it."""
        token = self.new_token()
        try:
            answer, committed = self.call(job, token)
            if committed:
                return answer.outcome, self._announce(*committed, token)
            report = ending(job.operation, job.claim, answer)
            decision = self.chained(report, token, self.may_run_in_place)
            return answer.outcome, self.store(
                decision, job.snapshot, leftover_of(job, report, token)
            )
        finally:
            self._lease.release(job.claim.token)

    def close(self) -> None:
        self._lease.release(*self._tokens)

    def call(
        self, job: Job, token: str = ""
    ) -> tuple[Answer, tuple[Snapshot, list[Committed]] | None]:
        """The answer, and the commit that holds it if the operation is atomic and done."""
        run, task, framework = job.snapshot.run, job.task, self.engine.framework
        call, committed = self._bind(job), None
        if isinstance(call, Answer):
            return call, None
        began = monotonic()
        with (
            tracing.attempt(
                task, run.progress.trace, run.id, job.operation, job.claim.number
            ) as finish,
            framework.around_handler(),
        ):
            if isinstance(job.claim, Attempt) and job.claim.atomic:
                answer, committed = self._call_and_commit(call, job, token)
            else:
                answer = framework.call(call, framework.finish)
            finish(answer)
        self.engine.handler_pace.note(task, monotonic() - began)
        if call.error:
            log_error(f"run={run.id} step={job.operation} raised", call.error)
        return answer, committed

    def chained(
        self, report: Report | Finding, token: str, may_claim: Callable[[Message], bool]
    ) -> Decision:
        """The report, and in the same commit the claim on what follows from it."""
        return deciding(report, offer=Offer(token, self.engine.settings.lease, may_claim))

    def taking(self, message: Message, token: str) -> Decision:
        lease = self.engine.settings.lease
        take = Take(message.operation, message.lookup, message.number, token, lease)
        return deciding(take, message.saga)

    def may_run_in_place(self, message: Message) -> bool:
        return (
            message.queue == self.queue
            and message.task in self.engine.tasks
            and message.task not in self.host.rate_limited
            and monotonic() - self._began < IN_PLACE_SECONDS
            and self._fits(message.timeout)
            and not self.host.stopping
        )

    def store(self, decision: Decision, known: Snapshot | None, leftover: Leftover) -> Job | None:
        """Outlasts the database. Deciding again on a fresh read settles an uncertain commit."""
        pause, report = 0.05, leftover.report or leftover.finding
        plain = deciding(report) if report else None
        try:
            while True:
                try:
                    snapshot, effects = self.engine.commit(
                        leftover.run_id, decision, known, if_paused=plain
                    )
                    break
                except UNAVAILABLE as error:
                    if pause == 0.05:
                        kind = type(error).__name__
                        logger.warning("run=%s waits for the database (%s)", leftover.run_id, kind)
                if not self._fits(0):
                    raise SoftTimeLimitExceeded
                time.sleep(pause)
                known, pause = None, min(2 * pause, 1)
        except SoftTimeLimitExceeded:
            self.host.leave(leftover)  # this process is about to be ended; its parent is not
            return None
        return self._announce(snapshot, [Committed.of(snapshot, effects)], leftover.token)

    def new_token(self) -> str:
        self._tokens.append(token := self._lease.hold())
        return token

    def _bind(self, job: Job) -> Call | Answer:
        engine, snapshot, claim = self.engine, job.snapshot, job.claim
        try:
            saga, storage = engine.sagas[snapshot.run.plan.saga], engine.settings.storage
            call = bound_call(saga, storage, snapshot.run, snapshot.input, job.operation, claim)
        except Exception as error:
            return Answer(Outcome.UNBOUND, describe(error))
        in_time = snapshot.clock() < claim.deadline and self._fits(
            claim.deadline - claim.claimed_at
        )
        given_up = isinstance(claim, Attempt) and claim.standing is not Standing.RUNNING
        return call if in_time and not given_up else Answer(Outcome.HANDED_BACK)

    def _call_and_commit(
        self, call: Call, job: Job, token: str
    ) -> tuple[Answer, tuple[Snapshot, list[Committed]] | None]:
        engine, run_id = self.engine, job.snapshot.run.id
        try:
            with engine.framework.atomic(engine) as atomic:
                inside = Inside(engine, atomic.execute)
                answer = call_atomically(call, atomic, Parent(run_id, job.operation), inside)
                if answer.outcome is not Outcome.DONE:
                    raise RollBack
                report = ending(job.operation, job.claim, answer)
                decision = self.chained(report, token, self.may_run_in_place)
                snapshot, effects = engine.commit(
                    run_id, decision, job.snapshot, atomic.execute, if_paused=deciding(report)
                )
        except RollBack:
            return answer, None
        except Exception as error:
            log_error(f"run={run_id} step={job.operation} could not commit", error)
            # If the commit went through after all, this second report is ignored.
            return Answer(Outcome.TRY_AGAIN, describe(error)), None
        return answer, (
            snapshot,
            [Committed.of(snapshot, effects), *inside.committed],
        )

    def _fits(self, seconds: float) -> bool:
        return monotonic() + seconds < self.received.ends_at

    def _announce(self, snapshot: Snapshot, committed: list[Committed], token: str) -> Job | None:
        with suppress(SoftTimeLimitExceeded):
            self.engine.announce(committed)
        return job_in(snapshot, token)


def leftover_of(job: Job, report: Report | Finding, token: str) -> Leftover:
    if isinstance(report, Report):
        return Leftover(job.snapshot.run.id, token, report=report)
    return Leftover(job.snapshot.run.id, token, finding=report)


def store_leftover(engine: Engine, leftover: Leftover) -> None:
    if report := leftover.report or leftover.finding:
        engine.apply(leftover.run_id, report)
    if found := held(engine.load(leftover.run_id).run, leftover.token):
        engine.apply(leftover.run_id, ending(*found, Answer(Outcome.HANDED_BACK)))
