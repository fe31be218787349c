"""One turn of a pool slot on a queue: claim, call the handlers, commit their reports, and repeat.

A round's reports are committed together with the next round's claims. One run is a round of one.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from math import inf
from pathlib import Path
from threading import Lock, Thread

from sagas.core import keys
from sagas.core.decide import held
from sagas.core.events import Answer, ClaimRequested, Offer, Outcome
from sagas.core.state import Attempt
from sagas.definition.calls import TASK_FAILED
from sagas.runtime import attempts
from sagas.runtime.attempts import Job
from sagas.runtime.committer import Committer
from sagas.runtime.coroutines import Coroutines, Wrap
from sagas.runtime.engine import Committed, Decision, Engine, Proposal, TaskInfo
from sagas.runtime.journal import Ending, Journal, Unstored
from sagas.runtime.scheduler import Scheduler
from sagas.store.database import Execute
from sagas.store.failures import UNAVAILABLE
from sagas.store.watchdog import clear_timer, set_timer
from sagas.store.work import Ready

TURN = 1  # seconds of claiming, after which the queue's other tasks get the slot
LONGEST_TURN = 3  # under a time limit, which soon after leaves no room for another attempt
MAX_ROUND = 100  # runs that are claimed ahead of their handlers
ROUND_SECONDS = 0.04  # that their handlers are expected to take
BYTES_PER_SECOND = 200e6  # of results that are stored, so that large ones make a round small
TOO_LONG = 0.25  # then what a round has not begun is handed back
POLL_SECONDS = 0.05  # between looks for work that no wake-up has told of
MAX_JOURNALED = 4096  # a longer result is not worth writing twice
_NOT_BEGUN = Answer(Outcome.HANDED_BACK)


@dataclass(frozen=True)
class Slot:
    """What the pool allows a turn, and does for it."""

    queues: Sequence[str]
    ends_at: float = inf  # when the message's time limit ends the process, on the monotonic clock
    concurrency: int = 1  # above 1 it runs only async handlers, and holds no slot of the pool
    takes: Callable[[str, TaskInfo], bool] = lambda task, info: True
    stopping: Callable[[], bool] = lambda: False
    is_awaited: Callable[[], bool] = lambda: True  # by a task that the worker has received
    as_task: Callable[[Job, Callable[[], Answer]], object] = lambda _, body: body()
    wrap: Wrap = lambda awaitable: awaitable
    on_backlog: Callable[[], None] = lambda: None  # there is more work than this slot has taken
    journals: Path | None = None
    single: str | None = None  # the turn is for one attempt of this task, which Celery limits


class Round:
    """Which claims may be held at once: async handlers, or quick idempotent ones, or one."""

    def __init__(self, slot: Slot, scheduler: Scheduler, seconds_left: float, running: int) -> None:
        self._slot, self._scheduler, self._seconds_left = slot, scheduler, seconds_left
        self._async, self._count, self._seconds = running, 0, 0.0
        self.refused: set[str] = set()

    @property
    def is_open(self) -> bool:
        return not self._count and self._async < self._slot.concurrency

    def room_for(self, task: str, info: TaskInfo, budget: float = ROUND_SECONDS) -> int:
        if not self._slot.takes(task, info) or info.policy.timeout >= self._seconds_left:
            return 0
        if self._slot.single:
            return task == self._slot.single and not self._count
        if self._slot.concurrency > 1:
            return self._slot.concurrency - self._async
        fitting = max(0, budget - self._seconds) / max(self._seconds_ahead(task, info), 1e-6)
        room = min(int(fitting), MAX_ROUND - self._count)
        return max(room, not self._count)

    def take(self, task: str, info: TaskInfo | None, number: int) -> bool:
        """A repeated attempt goes alone: it may be what killed the last process."""
        if info is None or info.policy.remote or not self.room_for(task, info, 2 * ROUND_SECONDS):
            return False
        if self._slot.concurrency > 1:
            self._async += 1
        elif number > 1 and self._count:
            return False
        else:
            self._count += 1
            self._seconds += self._seconds_ahead(task, info) if number == 1 else inf
        return True

    def _seconds_ahead(self, task: str, info: TaskInfo) -> float:
        ahead = info.policy.claimable_ahead and not info.lookup
        return self._scheduler.duration(task) if ahead else inf


class Executor:
    def __init__(self, engine: Engine, scheduler: Scheduler, slot: Slot) -> None:
        self._engine, self._scheduler, self._slot = engine, scheduler, slot
        self._store, self._committer = engine.store, Committer(engine, scheduler)
        self._timer, self._task = self._store.database.timer, cache(engine.task)
        self._began = self._looked_at = self._timer()
        self._journal, self._running = Journal(slot.journals), Coroutines(slot.wrap)
        self._lock = Lock()  # for the next two, which a helper thread may take away
        self._ahead: deque[Job] = deque()
        self._answered: list[tuple[Job, Answer]] = []
        self._helper: Thread | None = None
        self._may_hand_back = False
        self._rotation = count()
        self._may_find_work, self._has_claimed, self._has_run_out = True, False, False

    @property
    def has_room(self) -> bool:
        return len(self._running) < self._slot.concurrency

    def is_over(self, seconds: float = TURN) -> bool:
        """Whether the turn has run out, as opposed to its work."""
        if self._slot.stopping() or (self._slot.single and self._has_claimed):
            return True
        if (lasted := self._timer() - self._began) <= seconds or self._slot.concurrency > 1:
            return False
        if not self._has_run_out:
            must_end = self._slot.ends_at < inf and lasted > LONGEST_TURN
            self._has_run_out = must_end or self._scheduler.may_give_way(self._slot.is_awaited())
        return self._has_run_out

    def run(self, named: Ready | None = None) -> None:
        """`named` is the work that the message names."""
        committer = self._committer
        try:
            jobs = self.advance([], named)
            while jobs or self._running or committer.postponed or self._goes_on():
                if not jobs and max(self._timer(), committer.retry_at) >= self._slot.ends_at:
                    break
                self._perform(jobs)
                answered, self._answered = self._answered, []
                jobs = self.advance(answered)
        finally:
            clear_timer(self)
            self._running.close()
            committer.postpone(self._take_all())
            self._journal.close(committer.close())
            self._engine.heartbeat().stop_working(self)

    def advance(
        self, answered: Sequence[tuple[Job, Answer]], named: Ready | None = None, claim: bool = True
    ) -> list[Job]:
        """Commits these reports with the claims that follow, and returns those."""
        committer, round = self._committer, self._round()
        reports = [(job, job.ending(answer)) for job, answer in answered]
        if reports:
            self._decide_reports(reports, round, claim)
        if answered and not self._may_find_work:
            self._may_find_work = self._should_look(answered)
        if named and not self.is_over():
            self._may_find_work = False
            self._claim(round, [named])
        elif claim and round.is_open and not self.is_over():
            # Reports wait for this statement only if it is likely to find something.
            is_due = bool(self._running) and self._timer() - self._looked_at > POLL_SECONDS
            wanted = self._may_find_work and not answered
            if wanted or is_due or self._has_more():
                self._reserve(round)
        jobs = committer.commit()
        if self._journal.in_use and not committer.postponed:
            self._journal.restart(())
        for job in {job.task: job for job in jobs}.values():
            self._has_claimed, seconds = True, job.claim.deadline - job.claim.claimed_at
            # Only a handler that holds a slot is a reason for the rest of its queue to wait.
            lane = (job.task,) if self._slot.concurrency > 1 else (job.task, self._queue_of(job))
            self._engine.heartbeat().work_on(self, lane, seconds)
        return jobs

    def call(self, job: Job) -> tuple[Answer, list[Job] | None]:
        """For an atomic operation that is stored already, also the claims that came with it."""

        def commit(answer: Answer, execute: Execute) -> Committed:
            decision = Decision(self._store, job.snapshot, execute)
            chain = None if self.is_over(2 * TURN) else self._round()
            self._report(job, job.ending(answer), chain, decision)
            return self._engine.commit(job.run.id, decision.proposals, job.snapshot, execute)

        answer, committed = attempts.perform(self._engine, job, commit)
        if not committed:
            return answer, None
        self._committer.keep(job.run.id, job.ending(answer))
        return answer, self._committer.stored(committed)

    def _goes_on(self) -> bool:
        return self._may_find_work and not self.is_over()

    def _should_look(self, answered: Sequence[tuple[Job, Answer]]) -> bool:
        """New work has its own wake-up. Looking sooner would only make the rounds smaller."""
        return (
            self._timer() - self._looked_at > POLL_SECONDS
            or self._has_more()
            or any(job.run.plan.policy(job.operation).limited for job, _ in answered)
        )

    def _must_give_way(self, job: Job) -> bool:
        """A run with many items would keep the slot for its whole turn."""
        if self._slot.concurrency == 1 and not job.run.unwinding:
            with suppress(*UNAVAILABLE):
                return self._scheduler.others_wait(self._queue_of(job), job.run, self._slot.takes)
        return False

    def _has_more(self) -> bool:
        return any(self._scheduler.has_more(each, self._slot.takes) for each in self._slot.queues)

    def _queue_of(self, job: Job) -> str:
        queue = job.run.plan.policy(job.operation).queue
        return queue if queue in self._slot.queues else self._slot.queues[0]

    def _round(self) -> Round:
        seconds_left = self._slot.ends_at - self._timer()
        return Round(self._slot, self._scheduler, seconds_left, len(self._running))

    def _decide_reports(self, reports: list[tuple[Job, Ending]], round: Round, claim: bool) -> None:
        committer = self._committer
        for job, report in reports:
            committer.keep(job.run.id, report)
        # A run that has begun may go on a little longer, which saves queueing its next step.
        chain = None if self.is_over(2 * TURN) else round
        wide = {job.run.id: job for job, _ in reports if len(job.run.progress.live) > 1}
        if chain and claim and any(map(self._must_give_way, wide.values())):
            chain, self._may_find_work = None, True
        # Or an item's report would claim the next item, just before another's stops the run.
        stopping = wide and {job.run.id for job, each in reports if _may_stop_its_run(each.answer)}
        for job, report in reports:
            waits = job.run.id in wide and job.run.id in stopping
            committer.decide(
                job.snapshot, partial(self._report, job, report, None if waits else chain)
            )
        for job in wide.values() if chain and claim else ():
            committer.decide(job.snapshot, partial(self._claim_siblings, job, round))

    def _report(self, job: Job, report: Ending, round: Round | None, decision: Decision) -> None:
        """With a round, the next step is claimed too if that has room for it."""
        if round is None or report.answer.outcome is Outcome.HANDED_BACK:
            decision.add(Proposal(report))
            return
        token, queue = self._committer.new_token(job.run.id), self._queue_of(job)
        offer = Offer(token, self._store.database.lease, queue, round.refused)
        while found := held((tried := decision.tried(Proposal(report, offer)))[0], token):
            name, claim = found
            task = keys.task_name(job.run.plan.saga, name, not isinstance(claim, Attempt))
            if round.take(task, self._task(task), claim.number):
                decision.add(Proposal(report, Offer(token, offer.lease, queue, only=task)), tried)
                return
            round.refused.add(task)
        decision.add(Proposal(report), tried)

    def _claim_siblings(self, job: Job, round: Round, decision: Decision) -> None:
        """The run's other ready items and branches, so that they share its commits."""
        queue = self._queue_of(job)
        for each in decision.run.live():
            if (queued := each.queued) and queued.queue == queue:
                task = keys.task_name(job.run.plan.saga, each.name, queued.lookup)
                info = self._task(task)
                if info and not info.policy.limited and round.take(task, info, queued.number):
                    decision.add(self._request(job.run.id, each.name, info, queued.number))

    def _request(self, run_id: str, operation: str, info: TaskInfo, number: int) -> Proposal:
        token, lease = self._committer.new_token(run_id), self._store.database.lease
        return Proposal(ClaimRequested(operation, info.lookup, number, token, lease))

    def _reserve(self, round: Round) -> None:
        self._may_find_work, self._looked_at = False, self._timer()
        first = next(self._rotation) % len(queues := self._slot.queues)
        with suppress(*UNAVAILABLE):  # then the worker's poll wakes the queue again
            for queue in (*queues[first:], *queues[:first]):
                if reserved := self._scheduler.reserve(queue, round.room_for):
                    self._claim(round, reserved)
                    # An older list of lanes may lack the work that this turn was woken for.
                    self._may_find_work |= self._scheduler.listed_at(queue) < self._began
                    if self._has_more():
                        self._may_find_work = True
                        self._slot.on_backlog()

    def _claim(self, round: Round, reserved: list[Ready]) -> None:
        left = []
        for snapshot, task, name, number in reserved:
            if (info := self._task(task)) and round.take(task, info, number):
                claim = self._request(snapshot.run.id, name, info, number)
                self._committer.decide(snapshot, partial(Decision.add, proposal=claim))
            else:
                left.append(keys.command_key(snapshot.run.id, name, number, keys.is_lookup(task)))
        if left:
            self._may_find_work = True
            self._store.work.release(left)

    def _perform(self, jobs: list[Job]) -> None:
        for job in jobs:
            if self._slot.concurrency > 1:
                left = attempts.seconds_left(self._store, job)
                self._running.start(partial(self._perform_one, job), left)
            else:
                self._ahead.append(job)
        if len(self._ahead) > 1:
            self._journal.restart((job.run.id, job.claim.token) for job in self._ahead)
            self._may_hand_back = True
            set_timer(self, TOO_LONG, self._hand_back)
        for job in iter(self._next_ahead, None):
            self._journal.entered(job.run.id, job.claim.token)
            self._perform_one(job)
        clear_timer(self)
        with self._lock:
            helper, self._helper, self._may_hand_back = self._helper, None, False
        if helper:
            helper.join()
        if not self._answered:
            self._wait(may_claim=bool(jobs) and self._round().is_open and self._goes_on())

    def _next_ahead(self) -> Job | None:
        with self._lock:
            return self._ahead.popleft() if self._ahead else None

    def _perform_one(self, job: Job) -> None:
        found: list[tuple[Answer, list[Job] | None]] = []

        def body() -> Answer:
            found.append(self.call(job))
            return found[0][0]

        began = self._timer()
        self._slot.as_task(job, body)
        answer, following = found[0] if found else (TASK_FAILED, None)
        storing = len(answer.value or "") / BYTES_PER_SECOND
        self._scheduler.note_duration(job.task, self._timer() - began + storing)
        if self._journal.in_use and following is None and len(answer.value or "") < MAX_JOURNALED:
            self._journal.ended(job.run.id, job.ending(answer))
        with self._lock:
            self._answered += [(job, answer)] if following is None else []
            self._ahead += following or ()
            if self._ahead and len(job.run.progress.live) > 1 and _may_stop_its_run(answer):
                self._answered += [(e, _NOT_BEGUN) for e in self._ahead if e.run.id == job.run.id]
                self._ahead = deque(each for each in self._ahead if each.run.id != job.run.id)

    def _wait(self, may_claim: bool) -> None:
        """For an async handler to end, or for the database."""
        until_retry = max(0, self._committer.retry_at - self._timer())
        if self._running:
            self._running.wait(0 if may_claim else POLL_SECONDS)
        elif self._committer.postponed:
            time.sleep(until_retry)

    def _hand_back(self) -> None:
        """Called by the watchdog, while a handler that was expected to be quick holds the slot."""
        with self._lock:
            if self._may_hand_back:
                self._committer.postpone(self._take_all())
                self._helper = Thread(target=self._committer.store_postponed, daemon=True)
                self._helper.start()

    def _take_all(self) -> dict[str, Unstored]:
        taken: dict[str, Unstored] = defaultdict(Unstored)
        for job in self._ahead:
            taken[job.run.id].tokens.append(job.claim.token)
        for job, answer in self._answered:
            taken[job.run.id].endings.append(job.ending(answer))
        self._ahead, self._answered = deque(), []
        return taken


def _may_stop_its_run(answer: Answer) -> bool:
    is_stored = answer.outcome is Outcome.DONE and answer.value is not None and not answer.finishes
    return not (is_stored or answer.outcome is Outcome.ACCEPTED)
