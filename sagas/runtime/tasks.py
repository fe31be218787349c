"""The Celery tasks: one for each operation and reconciler, and the coordinator."""

from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any
from uuid import UUID

from celery import Task

from sagas.core import keys
from sagas.core.errors import NotFound
from sagas.core.events import Outcome
from sagas.runtime import coordinator
from sagas.runtime.engine import Engine
from sagas.runtime.execution import Delivery, Job
from sagas.runtime.host import STAMP, Host
from sagas.runtime.logs import log_error, logger
from sagas.runtime.publisher import SENT_AT, BrokerUnavailable
from sagas.store.database import UNAVAILABLE

OPTIONS = {"bind": True, "shared": False, "lazy": False, "typing": False, "ignore_result": True}


class AttemptFailed(Exception):
    """Marks the task as failed in Flower. It holds the outcome's name and nothing else."""


@dataclass
class _InPlace:
    delivery: Delivery
    job: Job
    following: Job | None = None


_in_place: ContextVar[_InPlace | None] = ContextVar("sagas_in_place", default=None)


def register(engine: Engine) -> None:
    """Adds the tasks that the app does not have yet. Each finds its handler by name when run."""
    app = engine.app
    if coordinator.TASK not in app.tasks:
        _register_coordinator(engine)
    for saga in list(engine.sagas.values()):
        for operation, placed in saga.operations.items():
            for lookup in (False, True) if placed.operation.reconciler else (False,):
                name = keys.task_name(saga.name, operation, lookup)
                if (
                    name not in app.tasks
                    and placed.operation.is_task
                    and not placed.operation.policy.remote
                ):
                    _register_operation(engine, name, saga.name, lookup)


def _register_operation(engine: Engine, name: str, saga: str, lookup: bool) -> None:
    def run(task: Task, *args: Any, **kwargs: Any) -> str:
        if inner := _in_place.get():
            outcome, inner.following = inner.delivery.perform(inner.job)
            return shown(outcome, lookup)
        try:
            run_id, operation, number = args
            sent_at = float(task.request.get(SENT_AT) or 0)
            fits = keys.task_name(saga, operation, lookup) == name and type(number) is int
            well_formed = fits and str(UUID(run_id)) == run_id and not kwargs
        except (TypeError, ValueError, AttributeError):
            well_formed = False
        host = task.request.get(STAMP)
        if not well_formed or not isinstance(host, Host):
            logger.warning("dropped a malformed message for %s", name)
            return "dropped"
        with closing(Delivery(engine, host, saga, run_id, _soft_limit(task))) as delivery:
            try:
                job = delivery.take(operation, lookup, number, sent_at)
                if job is None:
                    return "skipped"
                outcome, job = delivery.perform(job)
                while job:
                    job = _run_in_place(engine, task, host, _InPlace(delivery, job))
            except NotFound:
                logger.warning("dropped a message for %s: there is no such run %s", name, run_id)
                return "dropped"
            except Exception as error:
                log_error(f"run={run_id} step={operation} was abandoned to the sweeper", error)
                outcome = Outcome.UNKNOWN
        return shown(outcome, lookup)

    engine.app.task(run, name=name, throws=(AttemptFailed,), **OPTIONS)


def shown(outcome: Outcome, lookup: bool) -> str:
    answers = lookup and outcome in (Outcome.NOT_DONE, Outcome.REJECTED)
    if answers or outcome in (Outcome.DONE, Outcome.ACCEPTED, Outcome.HANDED_BACK):
        return str(outcome)
    raise AttemptFailed(str(outcome))


def _soft_limit(task: Task) -> float | None:
    hard, soft = task.request.timelimit or (None, None)
    return soft or hard or None


def _run_in_place(engine: Engine, outer: Task, host: Host, inner: _InPlace) -> Job | None:
    """Runs the job as a task of its own, which the worker's main process never hears of."""
    job, run = inner.job, inner.job.snapshot.run
    name = keys.task_name(run.plan.saga, job.operation, job.lookup)
    task_id = keys.command_key(run.id, job.operation, job.claim.number, job.lookup)
    args = (run.id, job.operation, job.claim.number)

    def tell(kind: str, **fields: Any) -> None:
        if host.sends_events:
            engine.publisher.send_event(outer.request.hostname, kind, uuid=task_id, **fields)

    lineage = {"root_id": run.id, "parent_id": outer.request.id}
    tell("task-received", name=name, args=repr(args), kwargs="{}", retries=0, **lineage)
    tell("task-started")
    began, context = monotonic(), _in_place.set(inner)
    try:
        result = engine.app.tasks[name].apply(args, task_id=task_id, throw=False)
    finally:
        _in_place.reset(context)
    if result.successful():
        tell("task-succeeded", result=repr(result.result), runtime=monotonic() - began)
    else:
        ours = isinstance(result.result, AttemptFailed)
        tell("task-failed", exception=repr(result.result) if ours else type(result.result).__name__)
    return inner.following


def _register_coordinator(engine: Engine) -> None:
    def coordinate(task: Task, *_: Any, **__: Any) -> None:
        try:
            coordinator.sweep(engine, by=coordinator.TASK)
        except UNAVAILABLE as error:
            logger.warning("cannot sweep without the database (%s)", type(error).__name__)

    def apply_async(task: Task, *args: Any, **options: Any) -> Any:
        # Behind other messages a sweep would be late, and workers then sweep for themselves.
        # So none is sent, and they never pile up in a queue that nobody reads.
        try:
            if engine.publisher.backlog(engine.route(task.name)):
                return None
        except BrokerUnavailable:
            return None
        options["expires"] = max(1, coordinator.STALE_SWEEPS * engine.settings.sweep_interval)
        return super(type(task), task).apply_async(*args, **options)

    engine.app.task(coordinate, name=coordinator.TASK, apply_async=apply_async, **OPTIONS)
