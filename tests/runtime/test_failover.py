"""Several hosts for the database or the broker. `make chaos MODE=cluster` has real outages."""

import socket
import time
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from amqp import ResourceLocked
from celery import Celery
from celery.worker.consumer import Consumer, Control
from kombu import Connection
from sqlalchemy import exc, text

from sagas.runtime import broker_connections
from sagas.runtime.celery import internals
from sagas.runtime.celery.failover import FailoverBootstep
from sagas.store.database import Database
from sagas.store.hosts import parse_url
from tests.runtime.test_pools import ASYNC_SAGAS
from tests.support import servers
from tests.support.waiting import until
from tests.support.wiretap import Wiretap


@pytest.mark.parametrize(
    ("hosts", "query"),
    [
        ("a:1,b:2", {"host": "a,b", "port": "1,2"}),
        ("a:1,b", {"host": "a,b", "port": "1,5432"}),
        ("a,b:2", {"host": "a,b", "port": "2,2"}),
        ("a,b", {"host": "a,b"}),
        ("[::1]:1,[::2]", {"host": "::1,::2", "port": "1,5432"}),
        ("a:1", {}),
    ],
)
def test_a_list_of_database_hosts_is_read(hosts, query):
    url = parse_url(f"postgresql://me:p,w%40@{hosts}/shop?sslmode=require")
    assert (url.password, url.database) == ("p,w@", "shop")
    assert url.query == query | {"sslmode": "require"}


def test_connections_go_to_the_host_that_last_took_writes(postgres):
    url = postgres.create_database()
    with closing(Wiretap(postgres, url)) as first:
        first.target = 0  # so it hangs up on each connection
        first.handle_error = tries = Mock()
        both = url.replace("@", f"@127.0.0.1:{first.server_address[1]},")
        with closing(Database(both)) as database:
            database.execute(text("SELECT 1"), {})
            database.close()
            first.target = postgres.port
            with database.writing() as execute:
                name = database.url.database
                execute(text(f"ALTER DATABASE {name} SET default_transaction_read_only = on"), {})
            assert tries.called
            assert not first.streams
            with pytest.raises(exc.OperationalError, match="read-only"):
                database.execute(text("SELECT 1"), {})


def test_workers_return_to_the_first_broker_where_new_senders_go(cluster):
    with servers.Redis() as first:
        first.stop()
        cluster.configure(broker_url=f"{first.url};{cluster.broker.url}")
        workers = [
            cluster.worker(pool=pool, TEST_WITHOUT=ASYNC_SAGAS) for pool in ("solo", "gevent")
        ]
        first.start()
        until(
            lambda: all(f":{first.port}/0\n" in each.output.split(" ready.")[1] for each in workers)
        )
        assert cluster.start("line").wait(60).state == "completed"


def test_a_redis_host_that_was_silent_is_not_waited_for_again_at_once():
    def time_out(_):
        tries.append(time.sleep(0.3))
        raise TimeoutError

    tries, silent = [], type("Connection", (), {"_connect": time_out})
    channel = type("Channel", (), {"connection_class": silent, "connection_class_ssl": silent})
    connection = broker_connections._failing_fast(channel, "url").connection_class()
    for error in (TimeoutError, ConnectionRefusedError):
        with pytest.raises(error):
            connection._connect()
    assert len(tries) == 1


def test_a_workers_broker_connections_get_keepalives_and_keep_its_own_options(server):
    app = Celery(set_as_current=False, broker=server(servers.Redis).url)
    app.conf.broker_transport_options = {"socket_connect_timeout": 30}
    broker_connections.notice_silence(app)
    with app.connection_for_read() as connection:
        opened = connection.default_channel.client.connection_pool.make_connection()
        opened.connect()
        assert opened.socket_connect_timeout == 30
        assert opened._sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert opened._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 1


@pytest.fixture
def consumer():
    app = Celery(set_as_current=False, broker="memory://one;memory://two")
    return Consumer(None, app=app, timer=Mock(), controller=Mock(), pool=Mock(is_green=False))


def test_no_host_is_tried_without_a_timeout_as_under_gevent(consumer):
    consumer.app.conf.broker_connection_timeout = None
    assert broker_connections.connect(consumer.app).connect_timeout == 5
    FailoverBootstep(consumer)
    assert consumer.app.connection_for_read().connect_timeout == 5


def test_the_prefetch_count_is_restored_by_the_consumers_own_loop(consumer):
    internals.Workarounds(consumer)
    consumer.qos = SimpleNamespace()  # which has nothing that a pool's thread could use
    consumer._restore_prefetch_count_after_connection_restart(None)
    assert len(consumer._pending_operations) == 1


def test_a_loop_without_a_hub_ends_once_a_write_has_failed(consumer, server):
    with Connection(server(servers.RabbitMQ).url) as consumer.connection:
        internals.Workarounds(consumer).start(consumer)
        opened = consumer.connection.connection
        opened.sock.shutdown(socket.SHUT_WR)
        with pytest.raises((BrokenPipeError, ConnectionResetError)):
            opened.send_heartbeat()
        with pytest.raises(ConnectionAbortedError):
            consumer.connection.drain_events(timeout=1)


def test_a_worker_outwaits_the_control_queue_of_its_lost_connection(consumer):
    [control] = [step for step in consumer.steps if isinstance(step, Control)]
    control.box = Mock(**{"start.side_effect": [ResourceLocked(), ResourceLocked(), None]})
    consumer.connection = consumer.app.connection_for_read()
    internals.Workarounds(consumer).start(consumer)
    consumer.restart_count = 0
    with pytest.raises(ResourceLocked):
        control.start(consumer)
    consumer.restart_count = 1
    control.start(consumer)
    _, retry, arguments = consumer.timer.call_after.call_args.args
    retry(*arguments)
    assert control.box.start.call_count == 3
