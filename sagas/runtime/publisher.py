"""Talks to the broker from a thread of its own, so that a frozen broker holds nobody for long.

Publishing is best effort: the outbox has every message, and the sweeper sends what was lost.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar
from uuid import uuid4

from celery import Celery
from kombu import Connection, Exchange, Producer, Queue

from sagas.core.events import Message
from sagas.runtime.logs import logger
from sagas.runtime.remote.envelopes import COMMAND
from sagas.store.records import MESSAGES

T = TypeVar("T")

PATIENCE = 1.0  # the longest that a caller waits
SOCKET_TIMEOUT = 5
CHUNK = 100
# Above the timeout, so that an attempt can finish late and say so before its process is ended.
SOFT_LIMIT_MARGIN = 5
HARD_LIMIT_MARGIN = 8
REMOTE_MARGIN = 20  # to ask for the claim, and for the receipt of the report
BATCH_TASK, BATCH_BODY = "sagas.batch", "sagas_batch"
SENT_AT = "sagas_sent_at"
AS_JSON = {"content_type": "application/json", "content_encoding": "utf-8"}


# One broker message: for one attempt or for a batch, and the time of its commit.
Parcel = tuple[list[Message], float]


class BrokerUnavailable(Exception):
    pass


class Publisher:
    def __init__(self, app: Celery, confirms: bool = False) -> None:
        """With `confirms`, RabbitMQ acknowledges each message."""
        self._app, self._confirms = app, confirms
        self._jobs: SimpleQueue[tuple[Callable[[Producer], Any], Future[Any]]] = SimpleQueue()
        self._producer: Producer | None = None
        self._busy_since: float | None = None
        self._failing = False
        Thread(target=self._serve, name="sagas-publisher", daemon=True).start()

    def send(self, parcels: Sequence[Parcel], commands: Mapping[str, str]) -> list[Message]:
        """Returns the messages that may not have gone."""
        for start in range(0, len(parcels), CHUNK):
            try:
                self._call(partial(self._publish, parcels[start : start + CHUNK], commands))
            except BrokerUnavailable:
                return [message for messages, _ in parcels[start:] for message in messages]
        return []

    def backlog(self, queue: str) -> int:
        declared = self._queue(queue)
        return int(self._call(lambda to: declared(to.channel).queue_declare().message_count))

    def send_event(self, hostname: str, kind: str, **fields: Any) -> None:
        """Tells Flower, without waiting."""
        fields["timestamp"] = time.time()

        def publish(producer: Producer) -> None:
            dispatcher = self._app.events.Dispatcher(producer.connection, hostname, enabled=False)
            dispatcher.publish(kind, fields, producer)

        with suppress(BrokerUnavailable):
            self._submit(publish)

    def broadcast(
        self, exchange: str, events: Callable[[], Sequence[tuple[str, str, str]]]
    ) -> None:
        """Takes each event's routing key, id and JSON. Raises unless the broker has them all."""
        topic = Exchange(exchange, "topic")

        def publish(producer: Producer) -> None:
            bindings = getattr(producer.channel, "get_table", None)
            if bindings and not bindings(
                exchange
            ):  # as on Redis, where the sender does the routing
                return
            for key, event_id, body in events():
                options = {"exchange": topic, "declare": [topic], "message_id": event_id}
                producer.publish(body, key, **AS_JSON, **options)

        self._call(publish)

    def _publish(
        self, parcels: Sequence[Parcel], commands: Mapping[str, str], producer: Producer
    ) -> None:
        amqp = self._app.amqp
        with producer.batch() if len(parcels) > 1 else nullcontext():
            for messages, sent_at in parcels:
                first = messages[0]
                name, task_id, root_id = first.remote or first.task, first.id, first.run_id
                args: tuple[object, ...] = (first.run_id, first.operation, first.number)
                hidden = {COMMAND: commands[first.id]} if first.remote else {}
                if len(messages) > 1:
                    name, args, hidden = (
                        BATCH_TASK,
                        (first.task,),
                        {BATCH_BODY: MESSAGES.dump(messages)},
                    )
                    task_id = root_id = str(uuid4())
                limit = first.timeout + (REMOTE_MARGIN if first.remote else 0)
                # No `expires`: an expired id is dropped as revoked when it is sent again.
                task = amqp.as_task_v2(
                    task_id,
                    name,
                    args,
                    root_id=root_id,
                    soft_time_limit=limit + SOFT_LIMIT_MARGIN,
                    time_limit=limit + HARD_LIMIT_MARGIN,
                    create_sent_event=self._app.conf.task_send_sent_event,
                    ignore_result=True,
                    argsrepr=repr(args),
                    kwargsrepr="{}",
                )
                task.headers[SENT_AT] = repr(sent_at)
                task.body[2].update(hidden)
                options = amqp.router.route({"queue": self._queue(first.queue)}, name)
                options |= {"serializer": "json", "retry": False}
                amqp.send_task_message(producer, name, task, **options)

    def _queue(self, name: str) -> Queue:
        # Not added to the app's own, or its workers would read another service's queue.
        queues = self._app.amqp.queues
        return queues.get(name) or queues.new_missing(name)

    def _submit(self, job: Callable[[Producer], T]) -> "Future[T]":
        busy_since = self._busy_since
        if busy_since is not None and time.monotonic() - busy_since > PATIENCE:
            raise BrokerUnavailable
        future: Future[T] = Future()
        # The caller's context goes along, for tracing tools that listen to Celery's signals.
        context = copy_context()
        self._jobs.put((lambda producer: context.run(job, producer), future))
        return future

    def _call(self, job: Callable[[Producer], T]) -> T:
        future = self._submit(job)
        try:
            return future.result(PATIENCE)
        except TimeoutError:
            future.cancel()
            raise BrokerUnavailable from None

    def _serve(self) -> None:
        while True:
            job, future = self._jobs.get()
            if not future.set_running_or_notify_cancel():
                continue
            self._busy_since = time.monotonic()
            try:
                result = self._attempt(job)
            except Exception as error:
                if not self._failing:
                    logger.warning(
                        "cannot reach the broker (%s); work waits in the database until it is back",
                        type(error).__name__,
                    )
                self._failing, self._busy_since = True, None
                future.set_exception(BrokerUnavailable())
            else:
                self._failing, self._busy_since = False, None
                future.set_result(result)

    def _attempt(self, job: Callable[[Producer], T]) -> T:
        reused = self._producer is not None
        try:
            self._producer = self._producer or self._connect()
            return job(self._producer)
        except Exception:
            broken, self._producer = self._producer, None
            if broken:
                hang_up(broken.connection)
            if not reused:
                raise
        return self._attempt(job)  # the connection was from before a restart

    def _connect(self) -> Producer:
        connection = connect(self._app, confirm_publish=self._confirms)
        return Producer(connection.default_channel, auto_declare=False)


def connect(app: Celery, **more: Any) -> Connection:
    """A connection that fails, and does not hang, when the broker is away."""
    timeouts = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")
    options = {**dict.fromkeys(timeouts, SOCKET_TIMEOUT), "max_retries": 0}
    options |= {name: value for name, value in more.items() if value}
    return app.connection_for_write(transport_options=options)


def hang_up(connection: Connection) -> None:
    with suppress(Exception):
        connection.collect(socket_timeout=PATIENCE)
