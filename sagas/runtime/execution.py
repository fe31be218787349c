"""Works off one message: claim, call, report, and go on in place while that is allowed."""

import time
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from celery.exceptions import SoftTimeLimitExceeded

from sagas.core import keys
from sagas.core.decide import decide, ending, held
from sagas.core.errors import NotFound
from sagas.core.events import Answer, Effects, Finding, Message, Outcome, Report, Take
from sagas.core.state import Attempt, Claim, Parent, RunState, Standing
from sagas.definition.calls import Call, bound_call, describe
from sagas.runtime import tracing
from sagas.runtime.engine import Decision, Engine, deciding
from sagas.runtime.framework import Atomic, RollBack
from sagas.runtime.host import Host, Leftover
from sagas.runtime.links import Committed, Inside, Link
from sagas.runtime.logs import log_error, logger
from sagas.runtime.starting import start_child
from sagas.store.database import UNAVAILABLE
from sagas.store.reads import Snapshot

IN_PLACE_SECONDS = 1  # then the queue's other messages get their turn


@dataclass(frozen=True)
class Job:
    """A claim that this process holds."""

    snapshot: Snapshot
    operation: str
    claim: Claim

    @property
    def lookup(self) -> bool:
        return not isinstance(self.claim, Attempt)


def call_atomically(call: Call, atomic: Atomic, place: Parent, link: Link) -> Answer:
    """Unless it is done, the caller must roll back."""
    answer = call(atomic.finish, atomic.connection)
    if call.spawn:
        return start_child(call.spawn, place, link)
    if answer.outcome is Outcome.ACCEPTED:
        return Answer(Outcome.UNBOUND, "it is atomic, and returned Accepted")
    return answer


class Delivery:
    def __init__(
        self, engine: Engine, host: Host, saga: str, run_id: str, time_limit: float | None
    ) -> None:
        self._engine, self._host, self._saga, self._run_id = engine, host, saga, run_id
        self._began = monotonic()
        self._time_limit = time_limit if host.kills_at_time_limit else None
        self._tokens: list[str] = []
        self._queue = ""
        self._children: list[Committed] = []

    def take(self, operation: str, lookup: bool, number: int, sent_at: float) -> Job | None:
        take = Take(operation, lookup, number, self._new_token(), self._engine.settings.lease)

        def decision(run: RunState, now: float) -> tuple[RunState, Effects]:
            if run.plan.saga != self._saga:
                raise NotFound
            if (known := run.operations.get(operation)) and known.queued:
                self._queue = known.queued.queue
            return decide(run, take, now)

        job = self._store(decision, None, Leftover(self._run_id, take.token))
        if job:
            self._engine.lease.reach(self._queue, min(sent_at, job.snapshot.now))
        return job

    def perform(self, job: Job) -> tuple[Outcome, Job | None]:
        """Returns what came of the job, and the next one if the same commit claimed it."""
        token = self._new_token()
        try:
            run, name = job.snapshot.run, job.operation
            span = tracing.attempt(
                keys.task_name(self._saga, name, job.lookup),
                run.progress.trace,
                run.id,
                name,
                job.claim.number,
            )
            with span as finish, self._engine.framework.around_handler():
                answer, committed = self._call(job, token)
                finish(answer)
            if committed:
                return answer.outcome, self._announce(*committed, token)
            report = ending(job.operation, job.claim, answer)
            leftover = Leftover(
                self._run_id,
                token,
                report if isinstance(report, Report) else None,
                report if isinstance(report, Finding) else None,
            )
            return answer.outcome, self._store(self._chained(report, token), job.snapshot, leftover)
        finally:
            self._engine.lease.release(job.claim.token)

    def close(self) -> None:
        for token in self._tokens:
            self._engine.lease.release(token)

    def _bind(self, job: Job) -> Call | Answer:
        engine, snapshot, claim = self._engine, job.snapshot, job.claim
        try:
            saga = engine.sagas[self._saga]
            storage = engine.settings.storage
            call = bound_call(saga, storage, snapshot.run, snapshot.input, job.operation, claim)
        except Exception as error:
            return Answer(Outcome.UNBOUND, describe(error))
        in_time = snapshot.clock() < claim.deadline and self._fits(
            claim.deadline - claim.claimed_at
        )
        given_up = isinstance(claim, Attempt) and claim.standing is not Standing.RUNNING
        return call if in_time and not given_up else Answer(Outcome.HANDED_BACK)

    def _call(self, job: Job, token: str) -> tuple[Answer, tuple[Snapshot, Effects] | None]:
        """The answer, and the commit that holds it if the operation is atomic and done."""
        call, framework = self._bind(job), self._engine.framework
        if isinstance(call, Answer):
            return call, None
        try:
            if not (isinstance(job.claim, Attempt) and job.claim.atomic):
                return call(framework.finish), None
            try:
                with framework.atomic(self._engine) as atomic:
                    inside = Inside(self._engine, atomic.execute)
                    answer = call_atomically(
                        call, atomic, Parent(self._run_id, job.operation), inside
                    )
                    if answer.outcome is not Outcome.DONE:
                        raise RollBack
                    report = ending(job.operation, job.claim, answer)
                    committed = self._engine.commit(
                        self._run_id,
                        self._chained(report, token),
                        job.snapshot,
                        atomic.execute,
                        if_paused=deciding(report),
                    )
                self._children = inside.committed
                return answer, committed
            except RollBack:
                return answer, None
            except Exception as error:
                log_error(f"run={self._run_id} step={job.operation} could not commit", error)
                # If the commit went through after all, this second report is ignored.
                return Answer(Outcome.TRY_AGAIN, describe(error)), None
        finally:
            if call.error:
                log_error(f"run={self._run_id} step={job.operation} raised", call.error)

    def _chained(self, report: Report | Finding, token: str) -> Decision:
        """The report, and in the same commit the claim on what follows from it."""

        def decision(run: RunState, now: float) -> tuple[RunState, Effects]:
            run, effects = decide(run, report, now)
            if report.answer.outcome is not Outcome.HANDED_BACK:
                for each in filter(self._may_run_in_place, effects.send):
                    if run.plan.policy(each.operation).limited:
                        continue
                    lease = self._engine.settings.lease
                    take = Take(each.operation, each.lookup, each.number, token, lease)
                    run, claimed = decide(run, take, now)
                    return run, effects.then(claimed)
            return run, effects

        return decision

    def _may_run_in_place(self, message: Message) -> bool:
        return (
            message.queue == self._queue
            and not message.remote
            and message.task in self._engine.app.tasks
            and message.task not in self._host.rate_limited
            and monotonic() - self._began < IN_PLACE_SECONDS
            and self._fits(message.timeout)
            and not self._host.stopping
        )

    def _fits(self, seconds: float) -> bool:
        return self._time_limit is None or monotonic() - self._began + seconds < self._time_limit

    def _store(self, decision: Decision, known: Snapshot | None, leftover: Leftover) -> Job | None:
        """Outlasts the database. Deciding again on a fresh read settles an uncertain commit."""
        pause, report = 0.05, leftover.report or leftover.finding
        plain = deciding(report) if report else None
        try:
            while True:
                try:
                    committed = self._engine.commit(self._run_id, decision, known, if_paused=plain)
                    break
                except UNAVAILABLE as error:
                    if pause == 0.05:
                        logger.warning(
                            "run=%s waits for the database (%s)", self._run_id, type(error).__name__
                        )
                if not self._fits(0):
                    raise SoftTimeLimitExceeded
                time.sleep(pause)
                known, pause = None, min(2 * pause, 1)
        except SoftTimeLimitExceeded:
            self._host.leave(leftover)  # this process is about to be ended; its parent is not
            return None
        return self._announce(*committed, leftover.token)

    def _announce(self, snapshot: Snapshot, effects: Effects, token: str) -> Job | None:
        with suppress(SoftTimeLimitExceeded):
            children, self._children = self._children, []
            self._engine.announce([Committed(snapshot.run, effects, snapshot.now), *children])
        found = held(snapshot.run, token)
        return Job(snapshot, *found) if found else None

    def _new_token(self) -> str:
        self._tokens.append(self._engine.lease.hold())
        return self._tokens[-1]


def store_leftover(engine: Engine, leftover: Leftover) -> None:
    if report := leftover.report or leftover.finding:
        engine.apply(leftover.run_id, report)
    if found := held(engine.load(leftover.run_id).run, leftover.token):
        engine.apply(leftover.run_id, ending(*found, Answer(Outcome.HANDED_BACK)))
