"""What the runtime and the store must add to the core's guarantees, which `judge` has."""

from bisect import insort
from collections import defaultdict
from functools import partial
from math import inf

from sqlalchemy import select

from sagas.core import keys
from sagas.core.run import Locking
from sagas.core.state import Cause, State
from sagas.store import tables
from sagas.store.database import STATEMENT_SECONDS
from sagas.store.outbox import MESSAGE
from sagas.store.work import RESERVED_FOR
from tests.simulation.providers import Violation
from tests.simulation.runtime.kernel import TICK

# Seconds, once faults have stopped.
MAX_DELAY = 30  # of anything that is due: a timer, ready work, a free lock or an internal message
MAX_TO_REST = 900  # until every run has ended, or waits for a person
_NEEDLESS = (Cause.STRANDED, Cause.STALLED, Cause.UNBOUND, Cause.UNSTORABLE)


class Checks:
    def __init__(self, world):
        self._world = world
        self._versions, self._claimed_at, self._events = {}, defaultdict(list), set()
        self._failed, self._by_key = set(), {}
        self._due_since, self._ready = {}, {}
        self._moved_at = defaultdict(float)  # when each task was last claimed
        self.longest_delay = 0

    def write(self, change):
        """As the statement runs."""
        for claim in change.effects.claims:
            if claim.task in self._world.clients.paused:
                raise Violation(f"{claim.task} was claimed while it was paused")

    def commit(self, change, run, written_at):
        world, effects = self._world, change.effects
        if change.before.version != self._versions.get(run.id, 0):
            raise Violation("a commit has overwritten one that it had not seen")
        self._versions[run.id] = change.before.version + 1
        if not change.before.version:
            key = run.plan.saga, change.before.key
            if key in self._by_key and not (
                run.progress.is_repeat and self._by_key[key] in self._failed
            ):
                raise Violation(f"{key} has a second run, and its last had not failed")
            self._by_key[key] = run.id
        if run.state is State.FAILED:
            self._failed.add(run.id)
        self._events |= {each.event_id for each in effects.lifecycle}
        for claim in effects.claims:
            if 0 < claim.policy.max_in_flight < self._in_flight(claim.task):
                raise Violation(f"{claim.task} has passed its max_in_flight")
            if claim.policy.rate:
                self._keeps_its_rate(claim.task, *claim.policy.rate, written_at)
        for work in effects.send:
            self._ready[work.id] = work, world.now
        for work in effects.withdraw:
            if any(each.operation == work.operation for each in effects.claims):
                # Once the other runs of this statement have been recorded.
                world.kernel.after(0, partial(self._was_its_turn, *self._ready[work.id]))
            del self._ready[work.id]
            self._moved_at[work.task] = world.now
        for entry in effects.history:
            if entry.event in ("unknown", "revoked"):
                self._had_to_be_given_up(run.operations[entry.operation], entry.attempt)
        for name, hold in run.holds.items():
            if hold.cause in _NEEDLESS:
                raise Violation(f"{name} is parked without need: {hold.reason}")

    def progress(self):
        """Called every second once faults have stopped."""
        now = self._world.now
        self._due_since = {each: self._due_since.get(each, now) for each in self._due()}
        for (what, *_), since in self._due_since.items():
            self.longest_delay = max(self.longest_delay, now - since)
            if now - since > MAX_DELAY:
                raise Violation(f"for {MAX_DELAY} s, {what}")

    def is_at_rest(self):
        is_busy = any(run.due_at < inf for run in self._world.runs.values())
        return not (is_busy or self._due_since or self._world.provider_timers)

    def left_behind(self):
        world = self._world
        rows = {
            "work": self._rows(tables.work.c.id),
            "outbox": self._rows(tables.outbox.c.id),
            "locks": self._rows(tables.locks.c.run_id),
            "limits": [token for token in self._rows(tables.slots.c.token) if token],
            "leases": world.reader.leases.workers(world.server.execute).leases,
            "journals": [
                path
                for worker in world.workers
                if worker.main.frozen_until < inf
                for path in (world.folder / worker.name).iterdir()
            ],
            "unpublished events": self._events - world.queues.events,
        }
        return [name for name, found in rows.items() if found]

    def all_is_stored(self):
        world, reads = self._world, self._world.reader.reads
        for run_id, found in reads.load(world.runs, world.server.execute).items():
            run, operations = world.runs[run_id], reads.whole(found.run, world.server.execute)
            stored = (found.run.state, found.run.progress, operations)
            if stored != (run.state, run.progress, run.operations):
                raise Violation(f"the database does not hold what {run_id[-2:]} committed")
        if world.clients.started - world.runs.keys():
            raise Violation("a start was acknowledged, and its run does not exist")

    def _due(self):
        world, runs = self._world, self._world.runs.values()
        holders = [each for each in runs if each.progress.locking is Locking.HOLDING]
        waiting = [each for each in runs if each.progress.locking is Locking.WAITING]
        blocked = {name for each in holders for name in each.progress.locks}
        for run in waiting * 2:  # which may wait behind a run that needs another lock too
            blocked.update(run.progress.locks if blocked & {*run.progress.locks} else ())
        for run in waiting:
            if blocked.isdisjoint(run.progress.locks):
                yield f"{run.id[-2:]} has waited for locks that nobody holds", None
        for run in runs:
            if run.due_at <= world.now:
                yield f"{run.id[-2:]} has been due, and not swept", run.due_at
            for operation in run.live():
                for each in operation.attempts:
                    if each.stopped_at is None and each.deadline < world.now:
                        yield "an attempt has been past its deadline, and not stopped", each.token
                if queued := operation.queued:
                    task = keys.task_name(run.plan.saga, operation.name, queued.lookup)
                    most = 0 if queued.lookup else run.plan.policy(operation.name).max_in_flight
                    if not 0 < most <= self._in_flight(task):
                        yield f"{task} has had ready work, and no claim", self._moved_at[task]
        for message_id in self._rows(tables.outbox.c.id, tables.outbox.c.kind == MESSAGE):
            yield "an internal message has not been delivered", message_id

    def _in_flight(self, task):
        return sum(
            attempt.stopped_at is None and not attempt.reported and attempt.counted
            for run in self._world.runs.values()
            for operation in run.live()
            if keys.task_name(run.plan.saga, operation.name) == task
            for attempt in operation.attempts
        )

    def _keeps_its_rate(self, task, most, period, at):
        insort(times := self._claimed_at[task], at)
        if any(b - a < period - 2 * TICK for a, b in zip(times, times[most:], strict=False)):
            raise Violation(f"{task} has passed its rate limit")

    def _was_its_turn(self, claimed, ready_since):
        """Several slots may overtake each other, and new work may come with its own message."""
        world, long_ago = self._world, self._world.now - RESERVED_FOR
        if sum(each.size for each in world.workers) == 1 and world.faults.last_at < long_ago - 1:
            # A repeated attempt is claimed alone, so a round that has begun passes over it.
            waited = [e for e, since in self._ready.values() if since < long_ago and e.number == 1]
            for other in waited if ready_since < long_ago else ():
                if other.task == claimed.task and other.priority < claimed.priority:
                    raise Violation(f"{claimed.task} was claimed ahead of a better priority")

    def _had_to_be_given_up(self, operation, number):
        """Not if its worker is well, even after an outage, or if a journal has it as not begun."""
        world, faults = self._world, self._world.faults
        for attempt in operation.attempts:
            if attempt.number == number and not attempt.reported and not attempt.accepted:
                process, ended_at = (
                    world.claimants[attempt.token],
                    world.handlers.ended_at.get(attempt.token),
                )
                is_slow = world.now >= attempt.deadline < (ended_at or 0) + STATEMENT_SECONDS
                if not (is_slow or faults.was_harmed(process, attempt.claimed_at)):
                    raise Violation(f"{operation.name} was given up, and its worker is well")
                if ended_at is None and process in world.handlers.died_inside:
                    if faults.spared_the_journal(process, attempt.claimed_at):
                        raise Violation(f"{operation.name} was given up, and had not been entered")

    def _rows(self, column, *conditions):
        self._world.server.set_clock(self._world.now)
        return [row[0] for row in self._world.server.execute(select(column).where(*conditions), {})]
