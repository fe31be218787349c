"""Runs a job as a Celery task of its own, which the worker's main process never hears of."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from time import monotonic
from typing import Any, TypeVar

from celery import Task
from celery.app.trace import build_tracer

from sagas.core import keys
from sagas.core.events import Outcome
from sagas.runtime.execution import Delivery, Job

T = TypeVar("T")

_EAGER = {"is_eager": True, "ignore_result": True, "delivery_info": {"is_eager": True}}

# What the task does, in place of taking a claim of its own.
task_body: ContextVar[Callable[[], str] | None] = ContextVar("sagas_in_place", default=None)


class AttemptFailed(Exception):
    """Marks the task as failed in Flower. It holds the outcome's name and nothing else."""


def shown(outcome: Outcome, lookup: bool) -> str:
    """What a task that came through the broker returns."""
    if _is_failure(outcome, lookup):
        raise AttemptFailed(str(outcome))
    return str(outcome)


def go_on(delivery: Delivery, job: Job | None) -> None:
    """Until a commit claims nothing more."""
    while job:
        job = run(delivery, job, delivery.perform)


def run(delivery: Delivery, job: Job, work: Callable[[Job], tuple[Outcome, T]]) -> T | None:
    """None if the task failed before `work` returned."""
    engine, outer, run_id, name = delivery.engine, delivery.received, job.snapshot.run.id, job.task
    task_id = keys.command_key(run_id, job.operation, job.claim.number, job.lookup)
    args, results = (run_id, job.operation, job.claim.number), []
    lineage = {"root_id": run_id, "parent_id": outer.task_id}

    def body() -> str:
        outcome, result = work(job)
        results.append(result)
        return str(outcome)  # Celery's record of an exception costs as much as four steps

    def tell(kind: str, **fields: Any) -> None:
        engine.publisher.send_event(outer.hostname, kind, uuid=task_id, **fields)

    if outer.host.sends_events:
        tell("task-received", name=name, args=repr(args), kwargs="{}", retries=0, **lineage)
        tell("task-started")
    # Without `headers`, Celery would search the request for them.
    request = dict(_EAGER, id=task_id, task=name, hostname=outer.hostname, headers={}, **lineage)
    began, context = monotonic(), task_body.set(body)
    try:
        traced = tracer(engine.tasks[name])(task_id, args, {}, request)
    finally:
        task_body.reset(context)
    if outer.host.sends_events:
        if traced.info is not None:
            tell("task-failed", exception=type(traced.info.retval).__name__)
        elif _is_failure(Outcome(traced.retval), job.lookup):
            tell("task-failed", exception=repr(AttemptFailed(traced.retval)))
        else:
            tell("task-succeeded", result=repr(traced.retval), runtime=monotonic() - began)
    return results[0] if results else None


@cache
def tracer(task: Task) -> Any:
    """What `Task.apply` would build anew for each call."""
    return build_tracer(task.name, task, eager=True, app=task.app)


def _is_failure(outcome: Outcome, lookup: bool) -> bool:
    answers = lookup and outcome in (Outcome.NOT_DONE, Outcome.REJECTED)
    return not (answers or outcome in (Outcome.DONE, Outcome.ACCEPTED, Outcome.HANDED_BACK))
