"""Brokers as projects really set them up."""

import pytest
from kombu import Connection, Queue

from sagas.runtime import broker
from tests.support.processes import free_port
from tests.support.waiting import until


@pytest.mark.parametrize("arguments", [{"x-queue-type": "quorum"}, {"x-max-priority": 5}])
def test_a_queue_with_other_arguments_is_left_as_it_is(make_crowd, arguments):
    cluster = make_crowd(broker="rabbitmq")
    with Connection(cluster.broker.url) as connection:
        queue = Queue("payments", queue_arguments=arguments, channel=connection.default_channel)
        queue.delete(), queue.queue_declare()
        try:
            cluster.worker("-Q", "celery")
            waiting = cluster.start("apart")
            assert cluster.start("timer").wait(60).state == "completed"
            assert until(lambda: queue.get(no_ack=True)).headers["root_id"] == waiting.id
        finally:
            queue.delete()


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_sagas_fail_over_to_the_second_host(make_crowd, kind):
    cluster = make_crowd(broker=kind)
    down = cluster.broker.url.replace(f":{cluster.broker.port}/", f":{free_port()}/")
    working = cluster.broker.url
    cluster.configure(broker_url=f"{down};{working}")
    run = cluster.start("timer")
    cluster.worker()
    assert run.wait(60).state == "completed"


def test_a_project_that_does_not_accept_json(make_crowd):
    cluster = make_crowd(accept_content=["pickle"], task_serializer="pickle")
    cluster.worker(pool="threads", C_FORCE_ROOT="1")
    assert cluster.start("line").wait(60).state == "completed"
    cluster.configure(task_serializer="json")
    worker = cluster.worker(ready=False, C_FORCE_ROOT="1")
    assert worker.popen.wait(60) != 0
    assert "accept_content must include" in worker.output


def test_events_that_cannot_go_are_bounded_and_hold_up_no_work(cluster):
    own = cluster.engine.broker()
    for number in range(3 * broker.MAX_EVENTS):
        own.send_event("worker", "task-started", uuid=str(number))
        assert len(own._events) <= broker.MAX_EVENTS
    cluster.start("line")
    until(cluster.backlog)
    assert own.problems == {}


@pytest.fixture
def without_redis(tmp_path):
    """The environment of a process in which that package cannot be imported."""
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['redis'] = None\n")
    return {"PYTHONPATH": str(tmp_path)}


def test_rabbitmq_needs_no_redis_client(make_cluster, without_redis):
    cluster = make_cluster(broker="rabbitmq")
    cluster.worker(**without_redis)
    assert cluster.start("plain").wait(60).state == "completed"


@pytest.mark.parametrize("command", ["celery worker", "celery beat", "sagas check"])
def test_a_missing_redis_client_is_named(cluster, without_redis, command):
    program, word = command.split()
    schedule = ("-s", cluster.folder / "beat") if word == "beat" else ()
    said = cluster.python(
        program, "-A", cluster.module, word, *schedule, fails=True, **without_redis
    )
    assert 'pip install "celery[redis]"' in said
    assert "Traceback" not in said
