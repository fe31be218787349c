"""The one file that touches private parts of Celery and kombu. A test pins each of them.

Only this worker's own objects are changed, and no class that tasks share.
"""

import sys
from collections.abc import Awaitable, Callable, Generator
from functools import cache, partial
from queue import Empty
from time import monotonic
from types import coroutine
from typing import Any

import celery
import kombu
from amqp import ResourceLocked
from billiard.einfo import ExceptionInfo
from celery import Celery, Task, _state, bootsteps, signals
from celery.app import trace
from celery.app.task import Context
from celery.concurrency import get_implementation

from sagas.runtime.logs import logger
from sagas.runtime.messages import SENT_AT

CONTROL_RETRY = 5  # seconds
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError)
_STAMP = "sagas_host"
_EAGER = {"is_eager": True, "ignore_result": True, "delivery_info": {"is_eager": True}}


def app_made_so_far() -> Celery | None:
    """`current_app` would make one up."""
    made = _state._tls.current_app or _state.default_app
    return made if made is not None and made.main != "default" else None


def stamp(request: Any, value: object) -> None:
    """In the main process. The task finds it with `stamp_of`."""
    request.request_dict[_STAMP] = value


def stamp_of(request: Any) -> Any:
    return request.get(_STAMP)


def copy_of(request: Any, **changes: Any) -> Any:
    return Context(vars(request), **changes)


def has_time_limits(pool: Any) -> bool:
    return is_green(pool) or is_prefork(pool)


def is_prefork(pool: Any) -> bool:
    return _name_of(pool) == "prefork"


def shares_a_process(pool: Any) -> bool:
    """Whether one slot can give another of this pool a job."""
    return _name_of(pool) in ("thread", "gevent")


def give_to_a_slot(pool: Any, job: Callable[[], object], seconds: float | None) -> bool:
    """Never blocks. Where the pool has time limits, it ends the job after so many seconds."""
    if is_green(type(pool)) and pool._pool.full():
        return False
    try:
        pool.apply_async(job, callback=_ignore, timeout=seconds, timeout_callback=_ignore)
    except RuntimeError:  # the pool has been shut down
        return False
    return True


def _ignore(*_: object) -> None:
    pass


def is_green(pool: Any) -> bool:
    return _name_of(pool) in ("gevent", "eventlet")


def slots_per_process(worker: Any) -> int:
    return 1 if _name_of(worker.pool_cls) in ("prefork", "solo") else int(worker.concurrency)


def _name_of(pool: Any) -> str:
    return str(get_implementation(pool).__module__).rpartition(".")[2]


def is_terminating() -> bool:
    """Whether a cold shutdown has begun. It is an exit code, which may be 0."""
    from celery.worker import state

    return state.should_terminate is not None and state.should_terminate is not False


def has_waiting_tasks() -> bool:
    """In a worker's main process: whether it has received more than its pool has begun."""
    state = sys.modules.get("celery.worker.state")  # which only a worker imports
    return state is not None and len(state.reserved_requests) > len(state.active_requests)


def rate_limited(consumer: Any) -> frozenset[str]:
    buckets = dict(getattr(consumer, "task_buckets", ()))
    return frozenset(name for name, limit in buckets.items() if limit and name.startswith("sagas."))


def is_rate_limited(consumer: Any, task: str) -> bool:
    return bool(consumer.task_buckets.get(task))


def sends_task_events(consumer: Any) -> bool:
    events = consumer.event_dispatcher
    return bool(events and events.enabled and "task" in (events.groups or ["task"]))


def before_connecting(consumer: Any, prepare: Callable[[Any], None]) -> None:
    """`prepare` gets each of the consumer's connections before Celery opens it."""
    ensure_connected = consumer.ensure_connected

    def prepare_and_connect(connection: Any) -> Any:
        prepare(connection)
        return ensure_connected(connection)

    consumer.ensure_connected = prepare_and_connect


def reconnect(consumer: Any, reason: str) -> None:
    """From the consumer's timer. Its loop ends as if the connection had broken."""

    def fail(**_: Any) -> None:
        raise ConnectionAbortedError(reason)

    if consumer.hub:
        fail()
    consumer.connection.drain_events = fail  # here the timer runs outside that loop


def wrap_body(task: Task, wrap: Callable[[Any], Any]) -> None:
    """Wraps what the worker calls for this one task."""
    if trace.task_has_custom(task, "__call__"):  # each task has a class of its own
        type(task).__call__ = wrap(type(task).__call__)
    else:
        task.run = wrap(task.run)


def serving(serve: Callable[[Task, Any], str]) -> dict[str, Any]:
    """Options for a task whose messages go to `serve`, with their request, past Celery's tracer.

    So a message fires no signals. What `serve` returns or raises is how Flower shows it.
    """

    def traced(task: Task, task_id: str, args: Any, kwargs: Any, request: Any = None) -> Any:
        began = monotonic()
        try:
            result = serve(task, Context(request or {}, id=task_id, args=args, kwargs=kwargs))
        except Exception:
            return ExceptionInfo(), True, monotonic() - began, None
        return result, None, monotonic() - began, repr(result)

    return {"__trace__": property(lambda task: partial(traced, task), lambda task, built: None)}


def run_in_place(task: Task, args: tuple[Any, ...], request: dict[str, Any]) -> Any:
    """Returns what the task returned or raised. `Task.apply` would build a tracer for each call."""
    request.update(_EAGER, task=task.name)
    # A tracer keeps these signals' lists of receivers, which older Celery replaces now and then.
    prerun, postrun = signals.task_prerun.receivers, signals.task_postrun.receivers
    tracer = _tracer(task, id(prerun), id(postrun), id(signals.task_success.receivers))
    traced = tracer(request["id"], args, {}, request)
    return traced.retval if traced.info is None else traced.info.retval


def rewrite_failure_logs(rewrite: Callable[[Any], bool]) -> None:
    """`rewrite` is a filter for the records of the tracer, which quote an exception's text."""
    trace.logger.addFilter(rewrite)


@cache
def _tracer(task: Task, *_receivers: int) -> Any:
    # A worker has done this. Without it, Celery 5.4 drops the request in `super().__call__`.
    trace._install_stack_protection()
    # Looked up now, since Sentry replaces this function.
    return trace.build_tracer(task.name, task, eager=True, app=task.app)


def with_current_task(awaitable: Awaitable[Any]) -> Awaitable[Any]:
    """Makes the task that is current now the current one whenever this coroutine runs.

    Celery keeps it for each greenlet.
    """
    task = _state.get_current_task()
    request, requests = task.request, task.request_stack

    @coroutine
    def stepping() -> Generator[Any, Any, Any]:
        steps, sent = awaitable.__await__(), None
        resume: Callable[[Any], Any] = steps.send
        while True:
            _state.push_current_task(task)
            requests.push(request)
            try:
                waits_for = resume(sent)
            except StopIteration as stop:
                return stop.value
            finally:
                requests.pop()
                _state.pop_current_task()
            try:
                resume, sent = steps.send, (yield waits_for)
            except BaseException as error:
                resume, sent = steps.throw, error

    return stepping()


class Workarounds(bootsteps.StartStopStep):  # type: ignore[misc]
    """Keeps a worker alive through things that end it in Celery and kombu as they stand."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _has_started = False

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        _drop_malformed_tasks(consumer)
        _keep_commands_out_of_logs(consumer)
        self._on_redis = consumer.conninfo.transport.driver_type == "redis"
        if self._on_redis and celery.version_info[:2] == (5, 7):
            _survive_redis_restart(consumer)
        _restore_prefetch_from_the_loop(consumer)

    def start(self, consumer: Any) -> None:
        if self._on_redis:
            _drop_malformed_envelopes(consumer.task_consumer.channel)
        if self._on_redis and consumer.hub and kombu.VERSION[:2] < (5, 7):
            _keep_polling(consumer.connection.transport.cycle)
        if not consumer.hub and consumer.connection.transport.driver_type == "amqp":
            _notice_failed_writes(consumer.connection)
        if not self._has_started:
            self._has_started = True
            _outwait_own_control_queue(consumer)


def _survive_redis_restart(consumer: Any) -> None:
    """Celery 5.7 clears the transport's client, then restores unacked messages through it."""
    handle = consumer.on_connection_error_after_connected

    def on_connection_error(error: Exception) -> None:
        connection = consumer.connection
        transport, collect = connection.transport, connection.collect

        def collect_and_keep_client(**options: Any) -> None:
            try:
                collect(**options)
            finally:
                transport.client = connection

        connection.collect = collect_and_keep_client
        handle(error)

    consumer.on_connection_error_after_connected = on_connection_error


def _keep_polling(cycle: Any) -> None:
    """kombu stops reading its queues when any connection closes, even as garbage."""
    stop_polling = cycle._on_connection_disconnect

    def on_disconnect(closed: Any) -> None:
        if any(client.connection is closed for _, client, _ in list(cycle._chan_to_sock)):
            stop_polling(closed)

    cycle._on_connection_disconnect = on_disconnect


def _restore_prefetch_from_the_loop(consumer: Any) -> None:
    """After a reconnect, a pool's thread would read RabbitMQ's reply, and garble the connection."""
    restore = consumer._restore_prefetch_count_after_connection_restart
    consumer._restore_prefetch_count_after_connection_restart = partial(consumer.call_soon, restore)


def _notice_failed_writes(connection: Any) -> None:
    """After an acknowledgement fails, gevent's loop would read a new connection with no queues."""
    opened, drain_events = connection.connection, connection.drain_events

    def drain_or_fail(**options: Any) -> Any:
        if not opened.connected:
            raise ConnectionAbortedError("a write to the broker has failed")
        return drain_events(**options)

    connection.drain_events = drain_or_fail


def _outwait_own_control_queue(consumer: Any) -> None:
    """RabbitMQ keeps it for a lost connection until its heartbeats lapse, which ends the worker."""
    from celery.worker.consumer.control import Control

    def start(control: Any, connection: Any) -> None:
        if connection is not consumer.connection:
            return
        try:
            control.box.start(consumer)
        except ResourceLocked:
            if not consumer.restart_count:  # then another worker has this one's name
                raise
            logger.info("remote control waits for the broker to drop this worker's old connection")
            control.box.stop(consumer)
            consumer.timer.call_after(CONTROL_RETRY, start, (control, connection))

    for step in consumer.steps:
        if isinstance(step, Control):
            step.start = lambda _, control=step: start(control, consumer.connection)


def _drop_malformed_tasks(consumer: Any) -> None:
    """A message that lacks a header such as `id` is otherwise redelivered for ever."""
    create = consumer.create_task_handler

    def create_task_handler() -> Callable[[Any], None]:
        handle = create()

        def on_task_received(message: Any) -> None:
            try:
                handle(message)
            except _MALFORMED as error:
                logger.warning("dropped a malformed message (%s)", type(error).__name__)
                if not message.acknowledged:
                    message.reject_log_error(logger, consumer.connection_errors)

        return on_task_received

    consumer.create_task_handler = create_task_handler


def _keep_commands_out_of_logs(consumer: Any) -> None:
    """Celery logs the whole body of a task that it does not know, and a command's holds data."""
    handle = consumer.on_unknown_task

    def on_unknown_task(body: Any, message: Any, error: Exception) -> None:
        handle("(not shown)" if SENT_AT in (message.headers or ()) else body, message, error)

    consumer.on_unknown_task = on_unknown_task


def _drop_malformed_envelopes(channel: Any) -> None:
    """An item in a Redis queue that is not a kombu envelope otherwise ends the worker."""
    read = channel.handlers["BRPOP"]

    def read_or_drop(**options: Any) -> Any:
        try:
            return read(**options)
        except _MALFORMED as error:
            logger.warning("dropped a malformed message (%s)", type(error).__name__)
            raise Empty from None

    channel.handlers["BRPOP"] = read_or_drop
