"""Talks to the broker from a thread of its own, so that a frozen broker holds nobody for long.

Publishing is best effort: the outbox has every message, and the sweeper sends what was lost.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from celery import Celery
from kombu import Producer

from sagas.core.events import Message
from sagas.runtime.logs import logger

T = TypeVar("T")

PATIENCE = 1.0  # the longest that a caller waits
SOCKET_TIMEOUT = 5
CHUNK = 100
# Above the timeout, so that an attempt can finish late and say so before its process is ended.
SOFT_LIMIT_MARGIN = 5
HARD_LIMIT_MARGIN = 8
SENT_AT = "sagas_sent_at"


class BrokerUnavailable(Exception):
    pass


class Publisher:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._jobs: SimpleQueue[tuple[Callable[[Producer], Any], Future[Any]]] = SimpleQueue()
        self._producer: Producer | None = None
        self._busy_since: float | None = None
        self._failing = False
        Thread(target=self._serve, name="sagas-publisher", daemon=True).start()

    def send(self, messages: Sequence[tuple[Message, float]]) -> list[Message]:
        """Takes messages with the time of their commit. Returns those that may not have gone."""
        for start in range(0, len(messages), CHUNK):
            try:
                self._call(partial(self._publish, messages[start : start + CHUNK]))
            except BrokerUnavailable:
                return [message for message, _ in messages[start:]]
        return []

    def backlog(self, queue: str) -> int:
        declared = self._app.amqp.queues[queue]
        return int(self._call(lambda to: declared(to.channel).queue_declare().message_count))

    def send_event(self, hostname: str, kind: str, **fields: Any) -> None:
        """Tells Flower, without waiting."""
        fields["timestamp"] = time.time()

        def publish(producer: Producer) -> None:
            dispatcher = self._app.events.Dispatcher(producer.connection, hostname, enabled=False)
            dispatcher.publish(kind, fields, producer)

        with suppress(BrokerUnavailable):
            self._submit(publish)

    def _publish(self, messages: Sequence[tuple[Message, float]], producer: Producer) -> None:
        for message, sent_at in messages:
            self._app.send_task(
                message.task,
                (message.run_id, message.operation, message.number),
                task_id=message.id,
                root_id=message.run_id,
                queue=message.queue,
                soft_time_limit=message.timeout + SOFT_LIMIT_MARGIN,
                time_limit=message.timeout + HARD_LIMIT_MARGIN,
                expires=None,  # an expired id is dropped as revoked when it is sent again
                headers={SENT_AT: repr(sent_at)},
                serializer="json",
                ignore_result=True,
                add_to_parent=False,
                producer=producer,
                retry=False,
            )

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
                with suppress(Exception):
                    broken.connection.collect(socket_timeout=PATIENCE)
            if not reused:
                raise
        return self._attempt(job)  # the connection was from before a restart

    def _connect(self) -> Producer:
        timeouts = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")
        options = {**dict.fromkeys(timeouts, SOCKET_TIMEOUT), "max_retries": 0}
        connection = self._app.connection_for_write(transport_options=options)
        return Producer(connection.default_channel, auto_declare=False)
