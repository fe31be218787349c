"""Keeps a worker alive through things that end it in Celery and kombu as they stand."""

from collections.abc import Callable
from functools import wraps
from queue import Empty
from typing import Any

import celery
from celery import bootsteps

from sagas.runtime.logs import logger
from sagas.runtime.publisher import SENT_AT

_MALFORMED = (KeyError, TypeError, ValueError, AttributeError)


class Workarounds(bootsteps.Step):  # type: ignore[misc]
    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        _drop_malformed_tasks(consumer)
        _keep_commands_out_of_logs(consumer)
        if consumer.conninfo.transport.driver_type == "redis":
            _drop_malformed_envelopes(consumer.conninfo.transport.Channel)
            if celery.version_info[:2] == (5, 7):
                _survive_redis_restart(consumer)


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
    read = channel._brpop_read

    @wraps(read)
    def read_or_drop(self: Any, **options: Any) -> Any:
        try:
            return read(self, **options)
        except _MALFORMED as error:
            logger.warning("dropped a malformed message (%s)", type(error).__name__)
            raise Empty from None

    channel._brpop_read = read_or_drop
