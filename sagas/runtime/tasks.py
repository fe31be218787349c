"""The Celery tasks: one for each operation and reconciler, the batch and the coordinator."""

from collections.abc import Callable
from contextlib import closing
from contextvars import ContextVar
from functools import cache
from time import monotonic
from typing import Any, TypeVar
from uuid import UUID

from celery import Task
from celery.app.trace import build_tracer

from sagas.core import keys
from sagas.core.errors import NotFound
from sagas.core.events import Answer, Outcome
from sagas.runtime import coordinator
from sagas.runtime.batches import Batch
from sagas.runtime.engine import Engine
from sagas.runtime.execution import Delivery, Job
from sagas.runtime.host import STAMP, Host
from sagas.runtime.logs import log_error, logger
from sagas.runtime.pace import MAX_BATCH
from sagas.runtime.publisher import BATCH_BODY, BATCH_TASK, SENT_AT, BrokerUnavailable
from sagas.store.database import UNAVAILABLE
from sagas.store.records import MESSAGES

T = TypeVar("T")

_EAGER = {"is_eager": True, "ignore_result": True, "delivery_info": {"is_eager": True}}
OPTIONS = {"bind": True, "shared": False, "lazy": False, "typing": False, "ignore_result": True}


class AttemptFailed(Exception):
    """Marks the task as failed in Flower. It holds the outcome's name and nothing else."""


# What the task that is run in place does.
_in_place: ContextVar[Callable[[], str] | None] = ContextVar("sagas_in_place", default=None)


def register(engine: Engine) -> None:
    """Adds the tasks that the app does not have yet. Each finds its handler by name when run."""
    app = engine.app
    if coordinator.TASK not in app.tasks:
        _register_coordinator(engine)
        _register_batch(engine)
    for saga in list(engine.sagas.values()):
        for operation, placed in saga.operations.items():
            runs_here = placed.operation.is_task and not placed.operation.policy.remote
            for lookup in (False, True) if placed.operation.reconciler else (False,):
                name = keys.task_name(saga.name, operation, lookup)
                if runs_here and name not in app.tasks:
                    _register_operation(engine, name, saga.name, lookup)


def _register_operation(engine: Engine, name: str, saga: str, lookup: bool) -> None:
    def run(task: Task, *args: Any, **kwargs: Any) -> str:
        if work := _in_place.get():
            return work()
        try:
            run_id, operation, number = args
            delivery, sent_at = _delivery(engine, task)
            fits = keys.task_name(saga, operation, lookup) == name and type(number) is int
            well_formed = fits and str(UUID(run_id)) == run_id and not kwargs
        except (TypeError, ValueError, AttributeError):
            well_formed = False
        if not well_formed:
            logger.warning("dropped a malformed message for %s", name)
            return "dropped"
        with closing(delivery):
            try:
                job = delivery.take(saga, run_id, operation, lookup, number)
                if job is None:
                    return "skipped"
                engine.lease.reach(delivery.queue, min(sent_at, job.snapshot.now))
                outcome, job = delivery.perform(job)
                while job:
                    job = _run_in_place(delivery, task, job, delivery.perform)
            except NotFound:
                logger.warning("dropped a message for %s: there is no such run %s", name, run_id)
                return "dropped"
            except Exception as error:
                log_error(f"run={run_id} step={operation} was abandoned to the sweeper", error)
                outcome = Outcome.UNKNOWN
        return shown(outcome, lookup)

    engine.app.task(run, name=name, throws=(AttemptFailed,), **OPTIONS)


def _register_batch(engine: Engine) -> None:
    def run(task: Task, *_: Any, **__: Any) -> str:
        try:
            messages = MESSAGES.load(task.request.get(BATCH_BODY))
            delivery, sent_at = _delivery(engine, task)
            if not 0 < len(messages) <= MAX_BATCH:
                raise ValueError
        except (TypeError, ValueError):
            logger.warning("dropped a malformed message for %s", BATCH_TASK)
            return "dropped"

        def call(job: Job) -> tuple[Outcome, Answer]:
            answer = delivery.call(job)[0]
            return answer.outcome, answer

        def as_a_task(job: Job) -> Answer:
            return _run_in_place(delivery, task, job, call) or Answer(
                Outcome.UNKNOWN, "its task failed"
            )

        with closing(delivery):
            try:
                Batch(delivery, as_a_task).work(messages, sent_at)
            except Exception as error:
                log_error("a batch goes on one run at a time", error)
                # Or one damaged run would hold up the same others each time.
                engine.publish([(each, sent_at) for each in messages], alone=True)
        return f"{len(messages)} runs"

    engine.app.task(run, name=BATCH_TASK, **OPTIONS)


def shown(outcome: Outcome, lookup: bool) -> str:
    if _is_failure(outcome, lookup):
        raise AttemptFailed(str(outcome))
    return str(outcome)


def _is_failure(outcome: Outcome, lookup: bool) -> bool:
    answers = lookup and outcome in (Outcome.NOT_DONE, Outcome.REJECTED)
    return not (answers or outcome in (Outcome.DONE, Outcome.ACCEPTED, Outcome.HANDED_BACK))


def _delivery(engine: Engine, task: Task) -> tuple[Delivery, float]:
    """And when the message was sent."""
    request = task.request
    hard, soft = request.timelimit or (None, None)
    if not isinstance(host := request.get(STAMP), Host):
        raise TypeError
    return Delivery(engine, host, soft or hard or None), float(request.get(SENT_AT) or 0)


@cache
def _tracer(task: Task) -> Any:
    """What `Task.apply` would build anew for each call."""
    return build_tracer(task.name, task, eager=True, app=task.app)


def _run_in_place(
    delivery: Delivery, outer: Task, job: Job, work: Callable[[Job], tuple[Outcome, T]]
) -> T | None:
    """Runs the job as a task of its own, which the worker's main process never hears of."""
    engine, run_id, name, results = delivery.engine, job.snapshot.run.id, job.task, []
    task_id = keys.command_key(run_id, job.operation, job.claim.number, job.lookup)
    args, outer_request = (run_id, job.operation, job.claim.number), outer.request
    lineage = {"root_id": run_id, "parent_id": outer_request.id}

    def body() -> str:
        outcome, result = work(job)
        results.append(result)
        return str(outcome)  # Celery's record of an exception costs as much as four steps

    def tell(kind: str, **fields: Any) -> None:
        engine.publisher.send_event(outer_request.hostname, kind, uuid=task_id, **fields)

    if delivery.host.sends_events:
        tell("task-received", name=name, args=repr(args), kwargs="{}", retries=0, **lineage)
        tell("task-started")
    request = {"id": task_id, "task": name, "hostname": outer_request.hostname, **_EAGER, **lineage}
    request["headers"] = {}  # or Celery searches the request for them
    began, context = monotonic(), _in_place.set(body)
    try:
        traced = _tracer(engine.app.tasks[name])(task_id, args, {}, request)
    finally:
        _in_place.reset(context)
    if delivery.host.sends_events:
        if traced.info is not None:
            tell("task-failed", exception=type(traced.info.retval).__name__)
        elif _is_failure(Outcome(traced.retval), job.lookup):
            tell("task-failed", exception=repr(AttemptFailed(traced.retval)))
        else:
            tell("task-succeeded", result=repr(traced.retval), runtime=monotonic() - began)
    return results[0] if results else None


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
