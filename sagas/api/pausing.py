"""Pauses one operation across all runs."""

from sagas.core import keys
from sagas.core.errors import NotFound, Refused
from sagas.definition.calls import clipped
from sagas.definition.names import suggestion
from sagas.runtime.engine import Engine


def pause(engine: Engine, saga: str, operation: str, reason: str, by: str) -> None:
    known = {name for _, each in engine.store.subscriptions.of(saga) for name in each.policies}
    if saga in engine.sagas:
        known |= {
            name for name, each in engine.sagas[saga].operations.items() if each.operation.is_task
        }
    if not known:
        raise NotFound(f"there is no saga {saga!r}. {suggestion(saga, engine.sagas)}")
    if operation not in known:
        raise NotFound(f"{saga} has no operation {operation!r}. {suggestion(operation, known)}")
    if not engine.store.limits.pause(keys.task_name(saga, operation), clipped(reason), by):
        raise Refused(f"{operation} is already paused")


def resume(engine: Engine, saga: str, operation: str) -> None:
    task = keys.task_name(saga, operation)
    if not engine.store.limits.resume(task):
        raise Refused(f"{saga} has no paused operation {operation!r}")
    for lane in engine.store.work.all_lanes():
        if lane.task == task and not lane.remote:
            engine.wake(lane.queue, task)
