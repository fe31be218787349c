"""Opens connections to the broker, and keeps every process on the same one of its hosts.

Left alone, each connection stays with the host that it found. If the hosts share no queues, senders
on one would never reach workers on another. So all use the first host that answers, and return to
an earlier one when it is back.
"""

import os
import socket
import time
from contextlib import suppress
from functools import cache
from threading import Lock, Thread
from typing import Any

from celery import Celery
from kombu import Connection

SOCKET_TIMEOUT = 5
PROBE_INTERVAL = 2  # seconds between looks at the earlier hosts
_TIMEOUTS = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")


def connect(app: Celery, **more: Any) -> Connection:
    """It fails, and does not hang, when no host answers."""
    connection = _unopened(app, **more)
    open_on_current_host(app, connection)
    return connection


def hang_up(connection: Connection) -> None:
    with suppress(Exception):
        connection.collect(socket_timeout=1)


def open_on_current_host(app: Celery, connection: Connection) -> None:
    """Leaves it unopened if there is no choice of host, or if none answers."""
    if has_choice(connection):
        _hosts(app, tuple(connection.alt)).open(connection)


def is_left_behind(app: Celery, connection: Connection) -> bool:
    """Whether this process has since moved to a host that shares no queues with this one."""
    if not (has_choice(connection) and connection.connected):
        return False
    return _hosts(app, tuple(connection.alt)).broker not in (None, _broker_of(connection))


def has_choice(connection: Connection) -> bool:
    return len(connection.alt) > 1 and connection.transport.driver_name != "sentinel"


def notice_silence(app: Celery) -> None:
    """Gives the app's own connections these defaults. Without them a worker may wait for ever."""
    if (options := app.conf.broker_transport_options) is not None:
        options.update(_keepalives(app) | options)  # in place, whatever name it was set under


def _keepalives(app: Celery) -> dict[str, Any]:
    def tcp(**values: int) -> dict[int, int]:
        return {getattr(socket, name): values[name] for name in values if hasattr(socket, name)}

    probes = tcp(TCP_KEEPIDLE=3, TCP_KEEPINTVL=1, TCP_KEEPCNT=SOCKET_TIMEOUT)
    kinds = {
        each.transport.driver_type
        for each in (app.connection_for_read(), app.connection_for_write())
    }
    if kinds == {"amqp"}:  # its client has a limit of its own on data that is not acknowledged
        return {"socket_settings": probes}
    if kinds == {"redis"}:
        return {
            "socket_connect_timeout": SOCKET_TIMEOUT,
            "socket_keepalive": True,
            "socket_keepalive_options": probes | tcp(TCP_USER_TIMEOUT=1000 * SOCKET_TIMEOUT),
        }
    return {}


def _unopened(app: Celery, **more: Any) -> Connection:
    options = _keepalives(app) | dict(app.conf.broker_transport_options or {})
    options |= {**dict.fromkeys(_TIMEOUTS, SOCKET_TIMEOUT), "max_retries": 0}
    options |= {name: value for name, value in more.items() if value}
    timeout = app.conf.broker_connection_timeout or SOCKET_TIMEOUT  # a gevent worker has none
    return app.connection_for_write(transport_options=options, connect_timeout=timeout)


def _broker_of(connection: Connection) -> str:
    """The nodes of a RabbitMQ cluster are one broker."""
    properties = getattr(connection.connection, "server_properties", {})
    return str(properties.get("cluster_name") or connection.host)


class _Hosts:
    def __init__(self, app: Celery, urls: tuple[str, ...]) -> None:
        self._app, self._urls = app, urls
        self._current, self._is_probing = 0, Lock()
        self.broker: str | None = None

    def open(self, connection: Connection) -> None:
        """Begins with the host that last answered, so that a silent one costs one timeout."""
        order = sorted(range(len(self._urls)), key=lambda index: index != self._current)
        if any(self._try(index, connection) for index in order):
            if self._current and self._is_probing.acquire(blocking=False):
                Thread(target=self._probe, name="sagas-broker-probe", daemon=True).start()

    def _try(self, index: int, connection: Connection) -> bool:
        try:
            connection.switch(self._urls[index])
            if (transport := connection.transport).driver_type == "redis":
                transport.Channel = _failing_fast(transport.Channel, self._urls[index])
            connection.ensure_connection(max_retries=0)
        except Exception:
            return False
        self._current, self.broker = index, _broker_of(connection)
        return True

    def _probe(self) -> None:
        while True:
            time.sleep(PROBE_INTERVAL)
            for index in range(self._current):
                with _unopened(self._app) as connection:
                    if self._try(index, connection):
                        break


@cache
def _failing_fast(channel: Any, url: str) -> type:
    """kombu's Redis channel, which does not wait for this host again just after it was silent.

    Redis's client reconnects for each command. A worker would wait out a timeout for every message
    that it has to acknowledge or give back, before it tried another host.
    """
    silent_until = 0.0

    def guarded(base: Any) -> type:
        def _connect(self: Any) -> Any:
            nonlocal silent_until
            if (began := time.monotonic()) < silent_until:
                raise ConnectionRefusedError("it has just failed to answer")
            try:
                return base._connect(self)
            except OSError:  # a refusal is quick, and so bars the host only for a moment
                silent_until = (now := time.monotonic()) + (now - began)
                raise

        return type(base.__name__, (base,), {"_connect": _connect})

    names = ("connection_class", "connection_class_ssl")
    return type("Channel", (channel,), {name: guarded(getattr(channel, name)) for name in names})


@cache
def _hosts(app: Celery, urls: tuple[str, ...]) -> _Hosts:
    return _Hosts(app, urls)


os.register_at_fork(after_in_child=_hosts.cache_clear)
