"""A participant's Celery task: ask for the claim, call the handler, and report."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from secrets import token_hex
from time import monotonic
from typing import Any

from celery import Celery, Task, shared_task

from sagas.core.events import Answer, Outcome
from sagas.definition.calls import Call, clipped, describe
from sagas.definition.context import Context
from sagas.definition.participants import Participant
from sagas.runtime import tracing
from sagas.runtime.framework import Framework
from sagas.runtime.logs import log_error, logger
from sagas.runtime.messages import COMMAND, TASK_OPTIONS, AttemptFailed, shown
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

_local = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_local).clear())


def register(handler: Served, framework: Callable[[], Framework]) -> None:
    """With every Celery app in this process, as for a shared task."""
    name = handler.participant.name
    served[name] = handler

    def run(task: Task, *_: Any, **__: Any) -> str:
        try:
            command = envelopes.parse(Command, task.request.get(COMMAND))
        except envelopes.Malformed:
            logger.warning("dropped a malformed message for %s", name)
            return "dropped"
        return _obey(*_connections(task.app), served[name], command, framework())

    shared_task(run, name=name, throws=(AttemptFailed,), **TASK_OPTIONS)


def _connections(app: Celery) -> tuple[RpcClient, Services]:
    if getattr(_local, "app", None) is not app:
        _local.client, _local.services, _local.app = RpcClient(app), read_services(app), app
    return _local.client, _local.services


def _obey(
    client: RpcClient, services: Services, handler: Served, command: Command, framework: Framework
) -> str:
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
        return "skipped"
    if grant is None:
        return "skipped"
    # Counted from before the claim, on this machine's own clock, so it errs early.
    deadline = asked_at + grant.seconds
    span = tracing.attempt(
        handler.participant.name, grant.trace, to.run_id, to.operation, to.number
    )
    with span as finish, framework.around_handler():
        answer = _call(services, handler.participant, barrier, command, grant, deadline, framework)
        finish(answer)
    try:
        client.ask(to.saga, report(answer, grant.key), without_broker=deadline - monotonic())
    except Unanswered as error:
        logger.warning("run=%s step=%s has no receipt: %s", to.run_id, to.operation, error)
    return shown(answer.outcome, to.lookup)


def bound(services: Services, participant: Participant, command: Command, grant: Grant) -> Call:
    to, storage = command.address, services.storage_for(participant.name)
    fields = {name: value for name, value in grant if name in Context.__dataclass_fields__}
    context = Context(run_id=to.run_id, **fields)
    return participant.call(command.data, context, to.lookup, grant.follows_unknown, storage)


def _call(
    services: Services,
    participant: Participant,
    barrier: BaseBarrier | None,
    command: Command,
    grant: Grant,
    deadline: float,
    framework: Framework,
) -> Answer:
    to = command.address
    try:
        call = bound(services, participant, command, grant)
    except Exception as error:
        return Answer(Outcome.UNBOUND, clipped(describe(error)))
    if monotonic() >= deadline:
        return Answer(Outcome.HANDED_BACK)
    return call_participant(call, barrier, grant, framework, to.run_id)


def call_participant(
    call: Call, barrier: BaseBarrier | None, grant: Grant, framework: Framework, run_id: str
) -> Answer:
    try:
        return barrier.run(call, grant) if barrier else framework.call(call, framework.finish)
    except Exception as error:
        log_error(f"run={run_id} step={grant.step} could not commit", error)
        return Answer(Outcome.UNKNOWN, clipped(describe(error)))
    finally:
        if call.error:
            log_error(f"run={run_id} step={grant.step} raised", call.error)
