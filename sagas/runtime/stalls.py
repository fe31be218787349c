"""Where work is due and nothing moves, and why. Every interface asks here."""

from collections.abc import Iterable
from dataclasses import dataclass

from sagas.runtime.engine import Engine
from sagas.store.database import Execute
from sagas.store.leases import HEARD_FOR, Workers
from sagas.store.work import Lane

BUSY_LEASES = 3  # for which workers may be busy with other tasks


@dataclass(frozen=True)
class Stall:
    queue: str
    task: str
    cause: str  # no_worker, no_handler, no_service, broker, not_taken or error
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
    workers, limited = store.leases.workers(execute), store.limits.holding_back(execute)
    found = ((each, _why(each, workers, each.task in limited, lease)) for each in due)
    return [
        Stall(lane.queue, lane.task, *why, lane.now - lane.ready_at) for lane, why in found if why
    ]


def _why(lane: Lane, workers: Workers, is_limited: bool, lease: float) -> tuple[str, str] | None:
    everyone = workers.capabilities
    if lane.problem:
        return "broker" if lane.remote else "error", lane.problem
    if lane.remote:
        able = [each for each in everyone if lane.task in each.stubs]
    elif readers := [each for each in everyone if lane.queue in each.queues]:
        able = [each for each in readers if lane.task in each.tasks]
    else:
        return "no_worker", "no live worker reads that queue"
    if not able:
        return "no_handler", "no live worker has its stub" if lane.remote else _NO_HANDLER
    is_heard = any((lane.queue, lane.task) in each.services for each in able)
    # A service that lacks this handler may be busy with the queue's other commands.
    is_left_out = lane.remote and not is_heard and lane.now - lane.ready_at > HEARD_FOR
    if is_limited or (lane.queue in workers.working_on and not is_left_out):
        return None
    if all(lane.queue in each.problems for each in able):
        return "broker", able[0].problems[lane.queue]
    if lane.now - lane.ready_at < BUSY_LEASES * lease:
        return None
    if lane.remote:
        return "no_service", "no service has asked for its commands"
    return "not_taken", "its workers take no work from it; they are busy, stuck or cut off"


_NO_HANDLER = "no live worker on that queue has its handler"
