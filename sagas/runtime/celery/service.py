"""A participant's Celery task. Its message is a list of commands, each an attempt of its own."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from time import monotonic
from typing import Any

from celery import Celery, Task, shared_task

from sagas.core.events import Answer, Outcome
from sagas.definition.calls import TASK_FAILED, Call, clipped, describe
from sagas.definition.context import Context
from sagas.definition.participants import Participant
from sagas.runtime import tracing
from sagas.runtime.broker import Broker
from sagas.runtime.celery import events, in_place, internals
from sagas.runtime.framework import Framework
from sagas.runtime.logs import log_error, logger
from sagas.runtime.messages import COMMAND
from sagas.runtime.remote import envelopes
from sagas.runtime.remote.barrier import BaseBarrier
from sagas.runtime.remote.client import RpcClient
from sagas.runtime.remote.envelopes import Command, Grant
from sagas.runtime.remote.worklist import Worklist
from sagas.runtime.settings import Services, read_services
from sagas.runtime.threads import PerProcess


@dataclass(frozen=True)
class Served:
    participant: Participant
    barrier: BaseBarrier | None


@dataclass(frozen=True)
class ServiceHost:
    """The worker's main process stamps this on each request."""

    journals: Path | None = None
    sends_events: bool = False
    is_rate_limited: bool = False  # by Celery, which counts messages


served: dict[str, Served] = {}

_local = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_local).clear())


def register(handler: Served, framework: Callable[[], Framework]) -> None:
    """With every Celery app in this process, as for a shared task."""
    name = handler.participant.name
    served[name] = handler

    def serve(task: Task, request: Any) -> str:
        commands, malformed = envelopes.parse_list(Command, request.get(COMMAND))
        alike = [each for each in commands if each.address.task == commands[0].address.task]
        if malformed or len(alike) < len(commands):
            logger.warning("dropped a malformed message for %s", name)
        if not alike:
            return "dropped"
        try:
            ended = _Message(task, request, served[name], framework()).obey(alike)
        except Exception as error:
            log_error(f"run={alike[0].address.run_id} was interrupted by an error in {name}", error)
            ended = in_place.Ended(type(error).__name__, True)
        return ended.shown()

    shared_task(in_place.body, name=name, **in_place.OPTIONS, **internals.serving(serve))


class _Message:
    def __init__(self, task: Task, request: Any, handler: Served, framework: Framework) -> None:
        self._task, self._request = task, request
        self._handler, self._framework = handler, framework
        self._host: ServiceHost = internals.stamp_of(request) or ServiceHost()
        self._client, self._services = _connections(task.app)
        self._ended = in_place.Ended("skipped", False)  # the attempt that the message names

    def obey(self, commands: list[Command]) -> in_place.Ended:
        self._barrier = None if commands[0].address.lookup else self._handler.barrier
        host, name, guarded = self._host, self._task.name, bool(self._barrier)
        limited = host.is_rate_limited
        Worklist(self._client, name, commands, guarded, host.journals, limited).work(self._as_task)
        return self._ended

    def _as_task(self, command: Command, grant: Grant, deadline: float) -> Answer:
        to, request, answer = command.address, self._request, TASK_FAILED
        args, hostname = (to.run_id, to.operation, to.number), request.hostname

        def perform() -> tuple[Answer, BaseException | None]:
            nonlocal answer
            try:
                call = bound(self._services, self._handler.participant, command, grant)
            except Exception as error:
                return (answer := Answer(Outcome.UNBOUND, clipped(describe(error)))), None
            if monotonic() >= deadline:
                return (answer := Answer(Outcome.HANDED_BACK)), None
            span = tracing.attempt(self._task.name, command.headers, *args)
            with span as finish, self._framework.around_handler():
                finish(answer := call_participant(call, self._barrier, grant, self._framework))
            return answer, call.error

        is_named = f"{request.id}:".startswith(f"{to.id}:")  # one that is sent again has a suffix
        attempt = in_place.Attempt(request.id if is_named else to.id, args, to.lookup, perform)
        run = partial(attempt.run, self._task, command.headers, hostname=hostname)
        if is_named:  # the worker sends its events
            self._ended = run()
        elif self._host.sends_events:
            fields = {"name": self._task.name, "args": repr(args), "root_id": to.run_id}
            events.telling(_broker_of(self._task.app)(), run, hostname, to.id, **fields)
        else:
            run()
        return answer


def _connections(app: Celery) -> tuple[RpcClient, Services]:
    if getattr(_local, "app", None) is not app:
        _local.client, _local.services, _local.app = RpcClient(app), read_services(app), app
    return _local.client, _local.services


@cache
def _broker_of(app: Celery) -> PerProcess[Broker]:
    return PerProcess(partial(Broker, app))


def bound(services: Services, participant: Participant, command: Command, grant: Grant) -> Call:
    to, storage = command.address, services.storage_for(participant.name)
    fields = {name: getattr(grant, name) for name in envelopes.CONTEXT}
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
