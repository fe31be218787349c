"""The Celery tasks: one for each operation and reconciler, the wake-up and the coordinator."""

from functools import partial
from math import inf
from time import monotonic
from typing import Any

from celery import Task

from sagas.core import keys
from sagas.runtime import coordinator
from sagas.runtime.broker import BrokerUnavailable
from sagas.runtime.celery import events, in_place, internals
from sagas.runtime.celery.host import Host
from sagas.runtime.celery.turn import Process, Turn
from sagas.runtime.engine import Engine
from sagas.runtime.logs import log_error, logger
from sagas.runtime.messages import WAKE_TASK
from sagas.runtime.threads import PerProcess
from sagas.store.failures import UNAVAILABLE

SHOWN_EVERY = 60  # seconds between the sweeps that Flower and signal handlers hear of
_SHOWN = "sagas_shown"  # a header
_OPTIONS = {**in_place.OPTIONS, "shared": False, "lazy": False}
_processes: dict[Engine, PerProcess[Process]] = {}


def use_pool(engine: Engine, pool: Any) -> None:
    _processes[engine]().pool = pool


def finish_async(engine: Engine, host: Host) -> None:
    """Before a process ends."""
    if process := _processes[engine].made:
        process.async_worker.close(lambda: host.aborting)


def register(engine: Engine) -> None:
    """Adds the tasks that the app does not have yet. Each finds its handler by name when run."""
    app = engine.app
    if coordinator.TASK not in app.tasks:
        _register_coordinator(engine)
        _processes[engine] = PerProcess(partial(Process, engine))
    own: dict[str, dict[str, Any]] = {WAKE_TASK: {"rate_limit": 0}}  # whatever the default is
    for saga in list(engine.sagas.values()):
        for name, placed in saga.operations.items():
            if placed.operation.is_task and not placed.operation.policy.remote:
                for lookup, handler in enumerate(placed.handlers()):
                    expected = {"throws": handler.task.task.throws} if handler.task else {}
                    own[keys.task_name(saga.name, name, bool(lookup))] = expected

    def serve(task: Task, request: Any) -> str:
        try:
            turn = Turn(engine, _processes[engine](), task, request)
        except (TypeError, ValueError, AttributeError, OverflowError):
            logger.warning("dropped a malformed message for %s", task.name)
            return "dropped"
        return turn.take()

    for name, options in own.items():
        if name not in app.tasks:
            app.task(in_place.body, name=name, **options, **_OPTIONS, **internals.serving(serve))


def _register_coordinator(engine: Engine) -> None:
    shown_at = -inf

    def sweep() -> None:
        try:
            coordinator.sweep(engine, by=coordinator.TASK)
        except UNAVAILABLE as error:
            logger.warning("cannot sweep without the database (%s)", type(error).__name__)
        except Exception as error:
            log_error("a sweep failed", error)

    def coordinate(task: Task, *_: Any, **__: Any) -> None:
        sweep()

    def serve(task: Task, request: Any) -> str:
        def as_task() -> in_place.Ended:
            internals.run_in_place(task, (), {"id": request.id, "hostname": request.hostname})
            return in_place.Ended("done", False)

        host = internals.stamp_of(request)
        if not request.get(_SHOWN):
            sweep()
        elif host and host.sends_events:
            broker, names = engine.broker(), (request.hostname, request.id)
            events.telling(broker, as_task, *names, name=task.name, args="()")
        else:
            as_task()
        return "done"

    def apply_async(task: Task, *args: Any, **options: Any) -> Any:
        nonlocal shown_at
        # Behind other messages a sweep would be late, and workers then sweep for themselves.
        # So none is sent, and they never pile up in a queue that nobody reads.
        try:
            if engine.broker().backlog(engine.route(task.name)):
                return None
        except BrokerUnavailable:
            return None
        options["expires"] = max(1, coordinator.STALE_SWEEPS * engine.settings.sweep_interval)
        if monotonic() - shown_at >= SHOWN_EVERY:
            shown_at, options["headers"] = (
                monotonic(),
                {**(options.get("headers") or {}), _SHOWN: 1},
            )
        return super(type(task), task).apply_async(*args, **options)

    own = {"apply_async": apply_async, "rate_limit": 0, "send_events": False}
    engine.app.task(
        coordinate, name=coordinator.TASK, **own, **_OPTIONS, **internals.serving(serve)
    )
