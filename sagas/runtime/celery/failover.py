"""Keeps a worker's consumer on the broker host that the senders use."""

from functools import partial
from typing import Any

from celery import bootsteps

from sagas.runtime import broker_connections as connections
from sagas.runtime.celery import internals


class FailoverBootstep(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        self._timer: Any = None
        conf = consumer.app.conf
        is_one_list = conf.broker_read_url == conf.broker_write_url
        self.enabled = is_one_list and connections.has_choice(consumer.conninfo)
        if self.enabled:
            # Celery removes it under gevent, where a silent host would then be tried for minutes.
            timeout = conf.broker_connection_timeout or connections.SOCKET_TIMEOUT
            conf.broker_connection_timeout = timeout
            choose_host = partial(connections.open_on_current_host, consumer.app)
            internals.before_connecting(consumer, choose_host)

    def start(self, consumer: Any) -> None:
        if self._timer and consumer.hub:  # whose timers may have ended with the last connection
            self._timer = self._timer.cancel()
        self._timer = self._timer or consumer.timer.call_repeatedly(1, self._follow, (consumer,))

    def _follow(self, consumer: Any) -> None:
        if consumer.connection and connections.is_left_behind(consumer.app, consumer.connection):
            internals.reconnect(consumer, "another host of the broker is in use now")
