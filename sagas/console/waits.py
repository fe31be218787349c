"""What a run waits for, and until when. The core's next move for each operation says which."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from math import inf
from typing import Literal

from sagas.api.operation_status import moment
from sagas.api.status import Status
from sagas.console.wording import utc
from sagas.core.cached import cached_property
from sagas.core.draft import work_of
from sagas.core.moves import Send, next_move
from sagas.core.plan import handler_of, is_hook
from sagas.core.run import Locking
from sagas.core.signals import expires_at
from sagas.core.state import RESTING, Operation, Phase, Queued, Standing
from sagas.runtime import stalls
from sagas.store.leases import Workers
from sagas.store.work import Backlog

Kind = Literal[
    "lock",
    "pause",
    "stall",
    "worker",
    "limit",
    "backlog",
    "attempt",
    "reply",
    "lookup",
    "settle",
    "retry",
    "round",
    "timer",
    "signal",
    "child",
    "event",
    "deadline",
]


@dataclass(frozen=True)
class Wait:
    kind: Kind
    text: str
    operation: str | None = None
    until: datetime | None = None  # None if no time will end it
    run: str | None = None  # the child, or the run that has the lock


def waits(status: Status) -> list[Wait]:
    return [] if status.pruned else list(_Waits(status))


class _Waits:
    def __init__(self, status: Status) -> None:
        self._status = status
        self._engine, self._run, _, self._now, self._execute = status._basis()

    def __iter__(self) -> Iterator[Wait]:
        run, status = self._run, self._status
        if run.progress.locking is Locking.WAITING:
            yield from self._locks()
        # Items of one step that wait for the same kind of thing make one line.
        alike: defaultdict[tuple[str, Kind], list[Wait]] = defaultdict(list)
        for operation in run.live():
            if operation.phase is Phase.OPEN and (wait := self._of(operation)):
                alike[handler_of(operation.name), wait.kind].append(wait)
        for (handler, kind), found in alike.items():
            first = min(found, key=lambda each: each.until.timestamp() if each.until else inf)
            each_own = ", each with its own run" if kind == "child" else ""
            more = f" The same holds for {len(found) - 1:,} more of {handler}{each_own}."
            yield replace(first, text=first.text + more) if len(found) > 1 else first
        if (flow := run.plan.flow) and not alike and run.state not in RESTING:
            if not status.blocked_by:
                at = max(run.progress.moved_at, run.created_at) + flow.deadline
                yield _wait("event", None, "Waits for an event or a subscriber", at, "; parks at")
        if status.deadline:
            text = f"Unwinds unless it has ended by {utc(status.deadline)}."
            yield Wait("deadline", text, until=status.deadline)

    def _locks(self) -> Iterator[Wait]:
        for each in self._status.blocked_by:
            behind = f"behind run {each.run_id} ({each.key}), which is {each.state}"
            yield Wait("lock", f"Waits for the lock {each.lock}, {behind}.", run=each.run_id)
        if not self._status.blocked_by:
            yield Wait("lock", "Waits to be given its locks, which no other run has.")

    def _of(self, operation: Operation) -> Wait | None:
        run, name = self._run, operation.name
        if (step := run.plan.action(name)) and step.signal:
            at = expires_at(run, step, operation)
            return _wait("signal", name, f"Waits for the signal {name}", at)
        if operation.hold:
            return None
        if child := operation.child:
            return Wait(
                "child", f"{name} waits for its run {child.run_id}.", name, run=child.run_id
            )
        if running := operation.having(Standing.RUNNING):
            last = running[-1]
            if last.accepted:
                text = f"{name} was accepted, and waits for a reply"
                return _wait("reply", name, text, last.deadline)
            text = f"Attempt {last.number} of {name} is running"
            return _wait("attempt", name, text, last.deadline, "; it times out at")
        if operation.lookup:
            text = f"The reconciler of {name} is being asked"
            return _wait("lookup", name, text, operation.lookup.deadline, "; it times out at")
        if operation.queued:
            return self._in_queue(name, operation.queued)
        if (run.holds or run.lacks_locks) and not is_hook(name):
            return None
        move = next_move(run, operation, self._now)
        return self._for_its_time(operation, move) if isinstance(move, Send) else None

    def _for_its_time(self, operation: Operation, move: Send) -> Wait:
        name, policy = operation.name, self._run.plan.policy(operation.name)
        own_time = operation.lookup_at if move.lookup else operation.attempt_at
        kind: Kind
        if move.at != own_time:  # the core has moved it to when nothing can still land
            kind, text = (
                "settle",
                f"{name} waits for its settle period (an earlier request may take effect)",
            )
        elif (
            move.lookup
            and (quiet := moment(operation.quiet_at(policy.settle)))
            and (quiet.timestamp() > self._now)
        ):
            kind = "settle"
            text = f"{name} is unknown (settle ends at {utc(quiet)}), and waits for a lookup"
        elif move.lookup:
            kind, text = "lookup", f"{name} is unknown, and waits for a lookup"
        elif operation.round > 1 and not operation.spent:
            kind, text = "round", f"{name} waits for round {operation.round:,} of {policy.rounds:,}"
        elif operation.attempt_count:
            why = operation.reason and f" ({operation.reason})"
            kind, text = "retry", f"{name} waits to retry{why}"
        else:
            kind, text = "timer", f"{name} waits for its delay"
        wait = _wait(kind, name, text, move.at)
        if move.at <= self._now and not self._workers.capabilities:
            return replace(wait, text=f"{wait.text} That has passed, but no worker is running.")
        return wait

    def _in_queue(self, name: str, queued: Queued) -> Wait:
        work, policy = work_of(self._run, name, queued), self._run.plan.policy(name)
        if pause := self._status.paused.get(name):
            why = pause.reason or "no reason given"
            return Wait("pause", f"{name} was paused by {pause.by or 'someone'}: {why}.", name)
        for stall in self._status.stalled:
            if (stall.queue, stall.task) == (work.queue, work.task):
                return Wait("stall", f"{stall}.", name)
        on_queue = f"on the queue {work.queue}"
        if lack := stalls.lack_of_workers(self._workers, work.queue, work.task, bool(work.remote)):
            return Wait("worker", f"{name} waits for a worker {on_queue}: {lack[1]}.", name)
        if policy.limited and not queued.lookup:
            room = self._engine.store.limits.room(work.task, policy, self._execute)
            if not room.claims and policy.rate and room.opens_in < inf:
                text = "{} waits for its rate_limit of {:,} in {:g} s".format(name, *policy.rate)
                return _wait(
                    "limit",
                    name,
                    text,
                    self._now + room.opens_in,
                    "; the next attempt is allowed at",
                )
            if not room.claims:
                limit = f"its max_in_flight of {policy.max_in_flight:,}"
                return Wait(
                    "limit", f"{name} waits for another attempt to end, under {limit}.", name
                )
        ready = sum(n for (queue, _), (n, _) in self._backlogs.items() if queue == work.queue)
        others = f", with {ready - 1:,} more ready" if ready > 1 else ""
        return Wait("backlog", f"{name} waits for a free worker {on_queue}{others}.", name)

    @cached_property
    def _workers(self) -> Workers:
        return self._engine.store.leases.workers(self._execute)

    @cached_property
    def _backlogs(self) -> dict[tuple[str, str], Backlog]:
        return self._engine.store.work.backlogs(self._execute)


def _wait(kind: Kind, name: str | None, text: str, at: float, joint: str = " until") -> Wait:
    until = moment(at)
    return Wait(kind, f"{text}{joint} {utc(until)}." if until else f"{text}.", name, until)
