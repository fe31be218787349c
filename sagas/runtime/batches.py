"""Works off a message that names many runs, with one commit for each round of their steps.

Only first attempts of idempotent operations are claimed ahead of their turn like this. If a round
takes too long, a second thread stores what is done and hands back what has not begun.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from threading import Event, Lock, Thread
from time import monotonic
from typing import NamedTuple

from celery.exceptions import SoftTimeLimitExceeded

from sagas.core.decide import Decision, is_queued
from sagas.core.events import Answer, Message, Outcome, Report
from sagas.runtime import in_place
from sagas.runtime.engine import Engine
from sagas.runtime.execution import Delivery, Job, job_in
from sagas.runtime.host import Leftover
from sagas.runtime.links import Committed
from sagas.runtime.logs import log_error
from sagas.runtime.pace import ROUND, TOO_LONG
from sagas.store.database import UNAVAILABLE
from sagas.store.reads import Snapshot

_TASK_FAILED = Answer(Outcome.UNKNOWN, "its task failed")


def claims_ahead(engine: Engine, message: Message) -> bool:
    """Whether at least two of its kind can share a round."""
    return message.claimable_ahead and engine.handler_pace.fitting(message.task, ROUND) > 1


class _Pending(NamedTuple):
    """A decision that waits for the round's commit, and the token that it may claim with."""

    snapshot: Snapshot
    decision: Decision
    token: str
    report: Report | None = None


class Batch:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery, self._engine = delivery, delivery.engine
        self._lock, self._over = Lock(), Event()
        self._ahead: deque[Job] = deque()
        self._answered: list[tuple[Job, Answer]] = []
        self._running: Job | None = None
        self._round_began = 0.0

    def work(self, messages: Sequence[Message]) -> None:
        if not self._suits(messages[0], len(messages)):
            self._engine.pass_on(messages, self._size(messages[0]))
            return
        watcher = Thread(target=self._watch, name="sagas-batch", daemon=True)
        watcher.start()
        try:
            if jobs := self._claim(messages):
                self._delivery.reached(jobs[0])
            while jobs:
                jobs = self._report(self._perform(jobs), go_on=not self._over.is_set())
        finally:
            self._over.set()
            watcher.join()

    def _size(self, message: Message) -> int:
        return self._engine.handler_pace.fitting(message.task, ROUND)

    def _suits(self, message: Message, count: int) -> bool:
        return count < 2 * self._size(message) and self._delivery.may_run_in_place(message)

    def _claim(self, messages: Sequence[Message]) -> list[Job]:
        by_run, pending, unfit = {each.run_id: each for each in messages}, [], []
        for snapshot in self._engine.store.reads.load(list(by_run)):
            message, token = by_run[snapshot.run.id], self._delivery.new_token()
            if not is_queued(snapshot.run, message):
                continue
            if snapshot.run.plan.policy(message.operation).claimable_ahead:
                pending.append(_Pending(snapshot, self._delivery.taking(message, token), token))
            else:  # not under this worker's code
                unfit.append(message)
        self._engine.pass_on(unfit, most=1)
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
            answer = in_place.run(self._delivery, job, self._call) or _TASK_FAILED
            with self._lock:
                self._answered.append((job, answer))

    def _call(self, job: Job) -> tuple[Outcome, Answer]:
        answer, _ = self._delivery.call(job)
        return answer.outcome, answer

    def _watch(self) -> None:
        while not self._over.wait(TOO_LONG / 2):
            with self._lock:
                took = monotonic() - self._round_began
                if self._running is None or took < TOO_LONG:
                    continue
                self._engine.handler_pace.note(self._running.task, took)
                rest = self._answered + [(job, Answer(Outcome.HANDED_BACK)) for job in self._ahead]
                self._answered, self._ahead = [], deque()
                self._over.set()
            try:
                self._report(rest, go_on=False)
            except Exception as error:
                log_error("a slow batch was abandoned to the sweeper", error)

    def _report(self, answered: list[tuple[Job, Answer]], go_on: bool) -> list[Job]:
        delivery, suits = self._delivery, dict[str, bool]()

        def may_claim(message: Message) -> bool:
            if not (go_on and message.claimable_ahead and message.queue == delivery.queue):
                return False
            if (task := message.task) not in suits:
                suits[task] = self._suits(message, len(answered))
            return suits[task]

        pending = []
        for job, answer in answered:
            report, token = Report(job.operation, job.claim.token, answer), delivery.new_token()
            decision = delivery.chained(report, token, may_claim)
            pending.append(_Pending(job.snapshot, decision, token, report))
        jobs = self._commit(pending)
        self._engine.lease.release(*(job.claim.token for job, _ in answered))
        return jobs

    def _commit(self, pending: list[_Pending]) -> list[Job]:
        """Together if that works. A run that has changed meanwhile is stored by itself."""
        engine, saved = self._engine, {}
        with suppress(*UNAVAILABLE, SoftTimeLimitExceeded):
            saved = engine.commit_together([(each.snapshot, each.decision) for each in pending])
        with suppress(SoftTimeLimitExceeded):
            engine.announce([Committed.of(*each) for each in saved.values()])
        jobs = []
        for snapshot, decision, token, report in pending:
            if (run_id := snapshot.run.id) in saved:
                jobs.append(job_in(saved[run_id][0], token))
            else:
                jobs.append(self._delivery.store(decision, None, Leftover(run_id, token, report)))
        return list(filter(None, jobs))
