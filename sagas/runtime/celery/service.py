"""A participant's Celery task: ask for the claim, call the handler, and report."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from secrets import token_hex
from time import monotonic
from typing import Any

from celery import Celery, Task, shared_task

from sagas.core.events import Answer, Outcome
from sagas.definition.calls import TASK_FAILED, Call, clipped, describe
from sagas.definition.context import Context
from sagas.definition.participants import Participant
from sagas.runtime import tracing
from sagas.runtime.celery import in_place, internals
from sagas.runtime.framework import Framework
from sagas.runtime.logs import log_error, logger
from sagas.runtime.messages import COMMAND
from sagas.runtime.remote import envelopes
from sagas.runtime.remote.barrier import BaseBarrier
from sagas.runtime.remote.client import RpcClient, Unanswered
from sagas.runtime.remote.envelopes import ClaimRequest, Command, Grant, ReportRequest, Said
from sagas.runtime.settings import Services, read_services


@dataclass(frozen=True)
class Served:
    participant: Participant
    barrier: BaseBarrier | None


served: dict[str, Served] = {}

_SKIPPED = in_place.Ended("skipped", False)
_local = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_local).clear())


def register(handler: Served, framework: Callable[[], Framework]) -> None:
    """With every Celery app in this process, as for a shared task."""
    name = handler.participant.name
    served[name] = handler

    def serve(task: Task, request: Any) -> str:
        try:
            command = envelopes.parse(Command, request.get(COMMAND))
        except envelopes.Malformed:
            logger.warning("dropped a malformed message for %s", name)
            return "dropped"
        try:
            ended = _obey(task, request, served[name], command, framework())
        except Exception as error:
            log_error(f"run={command.address.run_id} was left by {name}", error)
            ended = in_place.Ended(type(error).__name__, True)
        return ended.shown()

    shared_task(in_place.body, name=name, **in_place.OPTIONS, **internals.serving(serve))


def _connections(app: Celery) -> tuple[RpcClient, Services]:
    if getattr(_local, "app", None) is not app:
        _local.client, _local.services, _local.app = RpcClient(app), read_services(app), app
    return _local.client, _local.services


def _obey(
    task: Task, request: Any, handler: Served, command: Command, framework: Framework
) -> in_place.Ended:
    client, services = _connections(task.app)
    to, token, asked_at = command.address, token_hex(8), monotonic()
    barrier = None if to.lookup else handler.barrier

    def report(answer: Answer, key: int) -> ReportRequest:
        return ReportRequest(address=to, token=token, key=key, said=Said.of(answer))

    try:
        grant = client.ask(
            to.saga,
            ClaimRequest(address=to, token=token, guarded=bool(barrier), sent_at=command.sent_at),
        ).grant
    except Unanswered as error:
        logger.warning("run=%s step=%s is left for later: %s", to.run_id, to.operation, error)
        client.tell(to.saga, report(Answer(Outcome.HANDED_BACK), 0))
        return _SKIPPED
    if grant is None:
        return _SKIPPED
    # Counted from before the claim, on this machine's own clock, so it errs early.
    deadline = asked_at + grant.seconds
    answer = TASK_FAILED

    def perform() -> tuple[Answer, BaseException | None]:
        nonlocal answer
        try:
            call = bound(services, handler.participant, command, grant)
        except Exception as error:
            return (answer := Answer(Outcome.UNBOUND, clipped(describe(error)))), None
        if monotonic() >= deadline:
            return (answer := Answer(Outcome.HANDED_BACK)), None
        span = tracing.attempt(task.name, command.headers, to.run_id, to.operation, to.number)
        with span as finish, framework.around_handler():
            finish(answer := call_participant(call, barrier, grant, framework))
        return answer, call.error

    attempt = in_place.Attempt(request.id, (to.run_id, to.operation, to.number), to.lookup, perform)
    ended = attempt.run(task, command.headers, hostname=request.hostname)
    try:
        client.ask(to.saga, report(answer, grant.key), without_broker=deadline - monotonic())
    except Unanswered as error:
        logger.warning("run=%s step=%s has no receipt: %s", to.run_id, to.operation, error)
    return ended


def bound(services: Services, participant: Participant, command: Command, grant: Grant) -> Call:
    to, storage = command.address, services.storage_for(participant.name)
    fields = {name: value for name, value in grant if name in Context.__dataclass_fields__}
    context = partial(Context, run_id=to.run_id, **fields)
    return participant.call(
        command.data,
        command.untyped,
        context,
        command.carry,
        to.lookup,
        grant.follows_unknown,
        storage,
    )


def call_participant(
    call: Call, barrier: BaseBarrier | None, grant: Grant, framework: Framework
) -> Answer:
    try:
        return barrier.run(call, grant) if barrier else framework.call(call, framework.finish)
    except Exception as error:  # it could not commit
        return Answer(Outcome.UNKNOWN, clipped(describe(error)), error=call.note_error(error))
