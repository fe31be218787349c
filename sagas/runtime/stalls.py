"""Where work is due and nothing moves, and why. Every interface asks here."""

from collections.abc import Iterable
from dataclasses import dataclass

from sagas.runtime.engine import Engine
from sagas.store.database import Execute
from sagas.store.leases import Capabilities, Workers
from sagas.store.limits import counted_as
from sagas.store.work import Lane

BUSY_LEASES = 3  # for which workers may be busy with other tasks


@dataclass(frozen=True)
class Stall:
    queue: str
    task: str
    cause: str  # no_worker, no_handler, no_service, broker, not_taken, limit or error
    reason: str
    seconds: float  # for which the work has been ready

    def __str__(self) -> str:
        return f"{self.task} on the queue {self.queue} is stalled: {self.reason}"


def find(engine: Engine, execute: Execute, lanes: Iterable[Lane] | None = None) -> list[Stall]:
    """Work that waits for a pause, a limit or its turn in a backlog is not stalled."""
    store, lease = engine.store, engine.settings.lease
    lanes = store.work.all_lanes(execute) if lanes is None else lanes
    due = [each for each in lanes if not each.paused and each.now - each.ready_at > lease]
    if not due:
        return []
    workers, full = store.leases.workers(execute), store.limits.full(execute)
    used = store.limits.holding_back(execute)

    def counted(lane: Lane) -> str:
        info = engine.task(lane.task)
        return counted_as(lane.task, info.policy) if info and not info.lookup else lane.task

    def is_limited(lane: Lane) -> bool:
        """A limit that opened within the last lease may not have been noticed yet."""
        if counted(lane) not in used or (info := engine.task(lane.task)) is None:
            return counted(lane) in used
        policy = info.policy
        return policy.limited and store.limits.room(lane.task, policy, execute).opens_in > -lease

    found = ((e, _why(e, workers, is_limited(e), counted(e) in full, lease)) for e in due)
    return [
        Stall(lane.queue, lane.task, *why, lane.now - lane.ready_at) for lane, why in found if why
    ]


def lack_of_workers(
    workers: Workers, queue: str, task: str, remote: bool
) -> tuple[str, str] | None:
    """The cause and the reason, if no live worker could take this work."""
    if _able(workers, queue, task, remote):
        return None
    if remote:
        return "no_handler", "no live worker has its stub"
    if any(queue in each.queues for each in workers.capabilities):
        return "no_handler", "no live worker on that queue has its handler"
    return "no_worker", "no live worker reads that queue"


def _able(workers: Workers, queue: str, task: str, remote: bool) -> list[Capabilities]:
    if remote:
        return [each for each in workers.capabilities if task in each.stubs]
    return [each for each in workers.capabilities if queue in each.queues and task in each.tasks]


def _why(
    lane: Lane, workers: Workers, is_limited: bool, is_full: bool, lease: float
) -> tuple[str, str] | None:
    if lane.problem:
        return "broker" if lane.remote else "error", lane.problem
    if not (able := _able(workers, lane.queue, lane.task, lane.remote)):
        return lack_of_workers(workers, lane.queue, lane.task, lane.remote)
    if lane.task in workers.working_on:
        return None
    if is_limited:
        return ("limit", _LIMIT) if is_full and not lane.remote else None
    is_old = lane.now - lane.ready_at >= BUSY_LEASES * lease
    if lane.remote and is_old:
        if any(each.reached.get(lane.queue, 0) > lane.ready_at + lease for each in able):
            return "no_service", "its service has taken later commands; it may lack this handler"
    if lane.queue in workers.working_on:
        return None
    if all(lane.queue in each.problems for each in able):
        return "broker", able[0].problems[lane.queue]
    if not is_old:
        return None
    if lane.remote:
        return "no_service", "no service has asked for its commands"
    return "not_taken", "its workers take no work from it; they are busy, stuck or cut off"


_LIMIT = "attempts whose workers have gone fill its max_in_flight, until their timeout has passed"
