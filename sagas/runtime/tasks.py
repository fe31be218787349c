"""The Celery tasks: one for each operation and reconciler, the batch and the coordinator."""

from contextlib import closing
from math import inf
from time import monotonic
from typing import Any
from uuid import UUID

from celery import Task

from sagas.core import keys
from sagas.core.errors import NotFound
from sagas.core.events import Message, Outcome
from sagas.runtime import coordinator, in_place
from sagas.runtime.batches import Batch, claims_ahead
from sagas.runtime.engine import Engine
from sagas.runtime.execution import Delivery, Received
from sagas.runtime.host import STAMP, Host
from sagas.runtime.logs import log_error, logger
from sagas.runtime.pace import MAX_BATCH
from sagas.runtime.publisher import BATCH_BODY, BATCH_TASK, SENT_AT, BrokerUnavailable
from sagas.runtime.turns import Turns
from sagas.store.database import UNAVAILABLE
from sagas.store.records import MESSAGES

OPTIONS = {"bind": True, "shared": False, "lazy": False, "typing": False, "ignore_result": True}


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
        if work := in_place.task_body.get():
            return work()
        try:
            run_id, operation, number = args
            received = _received(task)
            fits = keys.task_name(saga, operation, lookup) == name and type(number) is int
            well_formed = fits and str(UUID(run_id)) == run_id and not kwargs
        except (TypeError, ValueError, AttributeError):
            well_formed = False
        if not well_formed:
            logger.warning("dropped a malformed message for %s", name)
            return "dropped"
        with closing(Delivery(engine, received)) as delivery:
            try:
                job = delivery.take(Message(run_id, saga, operation, lookup, number, "", 0))
                if job is None:
                    return "skipped"
                outcome, job = delivery.perform(job)
                in_place.go_on(delivery, job)
            except NotFound:
                logger.warning("dropped a message for %s: there is no such run %s", name, run_id)
                return "dropped"
            except Exception as error:
                log_error(f"run={run_id} step={operation} was abandoned to the sweeper", error)
                outcome = Outcome.UNKNOWN
        return in_place.shown(outcome, lookup)

    engine.app.task(run, name=name, throws=(in_place.AttemptFailed,), **OPTIONS)


def _register_batch(engine: Engine) -> None:
    def run(task: Task, *_: Any, **__: Any) -> str:
        try:
            messages = MESSAGES.load(task.request.get(BATCH_BODY))
            received = _received(task)
            if len(messages) > MAX_BATCH or len({each.task for each in messages}) != 1:
                raise ValueError
        except (TypeError, ValueError):
            logger.warning("dropped a malformed message for %s", BATCH_TASK)
            return "dropped"
        with closing(Delivery(engine, received, messages[0].queue)) as delivery:
            try:
                if not delivery.may_run_in_place(messages[0]):
                    engine.pass_on(messages, most=1)
                elif claims_ahead(engine, messages[0]):
                    Batch(delivery).work(messages)
                else:
                    Turns(engine, received).work(messages)
            except Exception as error:
                log_error("a batch goes on one run at a time", error)
                # Or one damaged run would hold up the same others each time.
                engine.pass_on(messages, most=1)
        return f"{len(messages)} runs"

    engine.app.task(run, name=BATCH_TASK, **OPTIONS)


def _received(task: Task) -> Received:
    request = task.request
    hard, soft = request.timelimit or (None, None)
    if not isinstance(host := request.get(STAMP), Host):
        raise TypeError
    ends_at = monotonic() + (soft or hard or inf) if host.kills_at_time_limit else inf
    return Received(request.id, request.hostname, host, float(request.get(SENT_AT) or 0), ends_at)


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
