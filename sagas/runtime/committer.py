"""Stores a slot's reports and claims: together where that works, and else each run by itself.

A report is kept until the database takes it, or refuses it for good.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial

from celery.exceptions import SoftTimeLimitExceeded

from sagas.core.decide import is_queued
from sagas.core.events import ClaimRequested
from sagas.core.keys import command_key
from sagas.runtime.attempts import Job, job_in
from sagas.runtime.engine import Committed, Decision, Engine
from sagas.runtime.journal import Ending, Unstored
from sagas.runtime.logs import logger
from sagas.runtime.scheduler import Scheduler
from sagas.store.failures import UNAVAILABLE, describe_error
from sagas.store.reads import Snapshot

_PASSING = (*UNAVAILABLE, SoftTimeLimitExceeded)
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1


class Committer:
    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self._engine, self._scheduler = engine, scheduler
        self._store, self._heartbeat = engine.store, engine.heartbeat()
        self._timer = self._store.database.timer
        self._decisions: dict[str, Decision | None] = {}  # None where deciding has failed
        self._pending: dict[str, Unstored] = defaultdict(Unstored)  # for the next commit
        self._latest: dict[str, Snapshot] = {}  # of runs with several jobs
        self._tokens: set[str] = set()
        self._pause = 0.0
        self.postponed: dict[str, Unstored] = defaultdict(Unstored)
        self.retry_at = 0.0

    def keep(self, run_id: str, end: Ending) -> None:
        self._pending[run_id].endings.append(end)

    def new_token(self, run_id: str) -> str:
        self._tokens.add(token := self._heartbeat.hold())
        self._pending[run_id].tokens.append(token)
        return token

    def decide(self, seen: Snapshot, add: Callable[[Decision], None]) -> None:
        """Adds to what the next commit does to a run."""
        run_id = seen.run.id
        if run_id not in self._decisions:
            latest = self._latest.get(run_id, seen)
            newest = latest if latest.version > seen.version else seen
            self._decisions[run_id] = Decision(self._store, newest)
        try:
            if decision := self._decisions[run_id]:
                add(decision)
        except Exception as error:
            self._decisions[run_id] = None
            if not isinstance(error, _PASSING):
                self._give_up(run_id, error)

    def commit(self) -> list[Job]:
        """Returns the claims that it has made."""
        decisions, self._decisions = list(filter(None, self._decisions.values())), {}
        changes, read_at = [each.change() for each in decisions if each.effects], self._timer()
        committed: dict[str, Committed] = {}
        with suppress(Exception):  # each run then meets its own error
            times = self._scheduler.save(changes) if changes else []
            for change, at in zip(changes, times, strict=True):
                if at is not None:
                    committed[change.run.id] = Committed(change.after(at, read_at), change.effects)
        for decision in decisions:
            if (run_id := decision.run.id) not in committed and self._timer() >= self.retry_at:
                committed |= self._alone(run_id, partial(self._decide_again, decision))
        jobs = self.stored(committed.values())
        if self._pending:
            self.postpone(self._pending)
            self._pending.clear()
        self.store_postponed()
        return jobs

    def stored(self, committed: Collection[Committed]) -> list[Job]:
        """Takes commits that hold all that was pending for their runs."""
        jobs: list[Job] = []
        for after, _ in committed:
            unstored = self._pending.pop(after.run.id, None) or Unstored()
            own = list(filter(None, (job_in(after, token) for token in unstored.tokens)))
            self._release(unstored, keeping=[job.claim.token for job in own])
            if len(after.run.progress.live) > 1:
                self._latest[after.run.id] = after
            jobs += own
        self._engine.announce(list(committed), wait=False)
        return jobs

    def postpone(self, unstored: Mapping[str, Unstored]) -> None:
        for run_id, each in unstored.items():
            self.postponed[run_id].endings += each.endings
            self.postponed[run_id].tokens += each.tokens

    def store_postponed(self) -> None:
        for run_id in list(self.postponed):
            if self._timer() < self.retry_at:
                return
            # To the back, so that a run whose row is locked holds up no other.
            unstored = self.postponed[run_id] = self.postponed.pop(run_id)
            if stored := self._alone(run_id, partial(unstored.store, self._engine, run_id)):
                self._release(self.postponed.pop(run_id))
                self._engine.announce(list(stored.values()), wait=False)
                self._pause = self._pause if self.postponed else 0

    def close(self) -> Mapping[str, Unstored]:
        """Returns what has not been stored."""
        self.postpone(self._pending)
        self._heartbeat.release(*self._tokens)
        return self.postponed

    def _decide_again(self, decision: Decision) -> Committed:
        committed = self._engine.commit(decision.run.id, decision.proposals, patient=False)
        asked = (
            each.event for each in decision.proposals if isinstance(each.event, ClaimRequested)
        )
        if left := [each for each in asked if is_queued(committed.after.run, each)]:
            # A limit has filled up meanwhile.
            run_id = decision.run.id
            self._store.work.release(
                command_key(run_id, e.operation, e.number, e.lookup) for e in left
            )
        return committed

    def _alone(self, run_id: str, commit: Callable[[], Committed]) -> dict[str, Committed]:
        try:
            return {run_id: commit()}
        except _PASSING as error:
            if not self._pause:
                logger.warning("run=%s waits for the database (%s)", run_id, describe_error(error))
            self._pause = min(max(2 * self._pause, FIRST_PAUSE), LONGEST_PAUSE)
            self.retry_at = self._timer() + self._pause
        except Exception as error:
            self._give_up(run_id, error)
        return {}

    def _give_up(self, run_id: str, error: Exception) -> None:
        """It would only fail again. The run's attempts become unknown as their leases lapse."""
        for waiting in (self._pending, self.postponed):
            self._release(waiting.pop(run_id, Unstored()))
        with suppress(Exception):
            self._scheduler.set_aside(run_id, error)

    def _release(self, unstored: Unstored, keeping: Iterable[str] = ()) -> None:
        tokens = {*unstored.tokens, *[each.token for each in unstored.endings]}.difference(keeping)
        self._tokens -= tokens
        self._heartbeat.release(*tokens)
