"""Works off a message that names many runs, with one commit for each round of their steps.

Only first attempts of idempotent operations are claimed ahead of their turn like this. If a round
takes too long, a second thread stores what is done and hands back what has not begun.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Event, Lock, Thread
from time import monotonic
from typing import NamedTuple

from celery.exceptions import SoftTimeLimitExceeded

from sagas.core.events import Answer, Message, Outcome, Report
from sagas.runtime.engine import Decision, deciding
from sagas.runtime.execution import Delivery, Job, job_in, leftover_of
from sagas.runtime.host import Leftover
from sagas.runtime.links import Committed
from sagas.runtime.logs import log_error
from sagas.runtime.pace import ROUND
from sagas.store.commits import Change
from sagas.store.database import UNAVAILABLE
from sagas.store.reads import Snapshot

TOO_LONG = 5 * ROUND


class _Pending(NamedTuple):
    """A decision that waits for the round's commit, and the token that it may claim with."""

    snapshot: Snapshot
    decision: Decision
    token: str
    job: Job | None = None
    report: Report | None = None


class Batch:
    def __init__(self, delivery: Delivery, call: Callable[[Job], Answer]) -> None:
        """`call` runs a job's handler as a task of its own."""
        self._delivery, self._engine, self._call = delivery, delivery.engine, call
        self._lock, self._over = Lock(), Event()
        self._ahead: deque[Job] = deque()
        self._answered: list[tuple[Job, Answer]] = []
        self._running: Job | None = None
        self._round_began = 0.0

    def work(self, messages: Sequence[Message], sent_at: float) -> None:
        delivery, engine = self._delivery, self._engine
        delivery.queue = messages[0].queue
        if not self._suits(messages[0], len(messages)):
            alone = not delivery.may_run_in_place(messages[0])
            engine.publish([(each, sent_at) for each in messages], alone=alone)
            return
        watcher = Thread(target=self._watch, name="sagas-batch", daemon=True)
        watcher.start()
        try:
            jobs = self._claim(messages, sent_at)
            if jobs:
                engine.lease.reach(delivery.queue, min(sent_at, jobs[0].snapshot.now))
            while jobs:
                jobs = self._report(self._perform(jobs), go_on=not self._over.is_set())
        finally:
            self._over.set()
            watcher.join()

    def _suits(self, message: Message, count: int) -> bool:
        quick = count <= 2 * self._engine.pace.batch_size(message.task) - 1
        return message.batchable and quick and self._delivery.may_run_in_place(message)

    def _claim(self, messages: Sequence[Message], sent_at: float) -> list[Job]:
        by_run, pending = {each.run_id: each for each in messages}, []
        for snapshot in self._engine.store.reads.load(list(by_run)):
            message, token = by_run[snapshot.run.id], self._delivery.new_token()
            if snapshot.run.plan.saga == message.saga:
                take = deciding(self._delivery.taking(message, token))
                if snapshot.run.plan.policy(message.operation).batchable:
                    pending.append(_Pending(snapshot, take, token))
                else:  # not under this worker's code
                    self._engine.publish([(message, sent_at)], alone=True)
        return self._commit(pending)

    def _perform(self, jobs: list[Job]) -> list[tuple[Job, Answer]]:
        with self._lock:
            self._ahead, self._round_began = deque(jobs), monotonic()
        while True:
            with self._lock:
                if not self._ahead:
                    answered, self._answered, self._running = self._answered, [], None
                    return answered
                job = self._running = self._ahead.popleft()
            answer = self._call(job)
            with self._lock:
                self._answered.append((job, answer))

    def _watch(self) -> None:
        while not self._over.wait(TOO_LONG / 2):
            with self._lock:
                took = monotonic() - self._round_began
                if self._running is None or took < TOO_LONG:
                    continue
                self._engine.pace.note(self._running.task, took)
                rest = self._answered + [(job, Answer(Outcome.HANDED_BACK)) for job in self._ahead]
                self._answered, self._ahead = [], deque()
                self._over.set()
            try:
                self._report(rest, go_on=False)
            except Exception as error:
                log_error("a slow batch was abandoned to the sweeper", error)

    def _report(self, answered: list[tuple[Job, Answer]], go_on: bool) -> list[Job]:
        suits: dict[str, bool] = {}

        def may_claim(message: Message) -> bool:
            if message.batchable and message.task not in suits:
                suits[message.task] = go_on and self._suits(message, len(answered))
            return (
                message.batchable and suits[message.task] and message.queue == self._delivery.queue
            )

        pending = []
        for job, answer in answered:
            report, token = (
                Report(job.operation, job.claim.token, answer),
                self._delivery.new_token(),
            )
            pending.append(
                _Pending(
                    job.snapshot,
                    self._delivery.chained(report, token, may_claim),
                    token,
                    job,
                    report,
                )
            )
        jobs = self._commit(pending)
        self._engine.lease.release(*(job.claim.token for job, _ in answered))
        return jobs

    def _commit(self, pending: list[_Pending]) -> list[Job]:
        """Together if that works. A run that has changed meanwhile is stored by itself."""
        changes, saved = {}, {}
        for each in pending:
            now = each.snapshot.clock()
            run, effects = each.decision(each.snapshot.run, now)
            if effects:
                changes[run.id] = Change(run, effects, each.snapshot.version, now, estimated=True)
        read_at = monotonic()
        with suppress(*UNAVAILABLE, SoftTimeLimitExceeded):
            saved = self._engine.store.commits.save(list(changes.values())) if changes else {}
        with suppress(SoftTimeLimitExceeded):
            self._engine.announce(
                [Committed(changes[id].run, changes[id].effects, at) for id, at in saved.items()]
            )
        jobs = []
        for each in pending:
            run_id = each.snapshot.run.id
            if run_id in saved:
                jobs.append(
                    job_in(
                        each.snapshot.followed_by(changes[run_id].run, saved[run_id], read_at),
                        each.token,
                    )
                )
            elif each.job and each.report:
                jobs.append(
                    self._delivery.store(
                        each.decision, None, leftover_of(each.job, each.report, each.token)
                    )
                )
            elif run_id in changes:
                jobs.append(self._delivery.store(each.decision, None, Leftover(run_id, each.token)))
        return list(filter(None, jobs))
