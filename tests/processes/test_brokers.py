"""Failure cases in which the broker loses, repeats or garbles messages."""

import json

import pytest

from tests.support.cluster import QUEUES, REFUNDED, SHIPPED, events
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("database", "broker", "pool"),
    [
        pytest.param("postgresql", "redis", "prefork", marks=pytest.mark.cold),
        pytest.param("postgresql", "rabbitmq", "threads", marks=pytest.mark.cold),
        pytest.param("postgresql", "folder", "solo", marks=pytest.mark.cold),
        ("sqlite", "folder", "prefork"),
        ("sqlite", "redis", "threads"),
        ("sqlite", "rabbitmq", "solo"),
    ],
)
def test_orders_complete_and_unwind(make_cluster, database, broker, pool):
    cluster = make_cluster(database, broker)
    provider = cluster.provider
    provider.script("charge", "declined", "reject")
    provider.script("charge", "flaky", "busy", "lose_reply")
    provider.script("ship", "unshippable", then="busy")
    cluster.worker(pool=pool)
    cluster.beat()
    expected = {
        "good": ("completed", SHIPPED),
        "flaky": ("completed", SHIPPED),
        "declined": ("failed", ["reserve", "release"]),
        "unshippable": ("failed", REFUNDED),
    }
    runs = {order: cluster.start("queued", order) for order in expected}
    assert {o: (run.wait(60).state, provider.ledger(o)) for o, run in runs.items()} == expected
    charge_key = provider.requests("unshippable", "charge")[0].key
    assert provider.requests("unshippable", "refund")[0].data == ["charge-unshippable", charge_key]
    until(lambda: cluster.sql("SELECT finished_by FROM sagas_sweeper") == [("sagas.coordinate",)])
    until(lambda: not cluster.waiting())


@pytest.mark.parametrize("fault", ["flush", "restart", "freeze"])
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_runs_outlive_a_broken_broker(make_cluster, broker, fault):
    cluster = make_cluster(broker=broker)
    provider = cluster.provider
    gates = [
        provider.gate("charge", "during", "after"),
        provider.gate("refund", "undoing", "after"),
    ]
    provider.script("ship", "undoing", "reject")
    worker = cluster.worker(concurrency=2)
    cluster.beat()
    runs = {order: cluster.start("queued", order) for order in ("during", "undoing")}
    for gate in gates:
        gate.reached()
    # The pool is full: some of these are prefetched, and the rest wait in the broker.
    runs |= {f"between-{n}": cluster.start("queued", f"between-{n}") for n in range(12)}

    if fault == "flush":
        cluster.broker.flush(QUEUES)
    else:
        cluster.broker.stop() if fault == "restart" else cluster.broker.freeze()
    runs["meanwhile"] = cluster.start("queued", "meanwhile")  # returns while the broker is away
    for gate in gates:
        gate.open()
    until(lambda: runs["during"].status().steps["charge"].state == "done")
    cluster.broker.start()

    for order, run in runs.items():
        expected = ("failed", REFUNDED) if order == "undoing" else ("completed", SHIPPED)
        assert (run.wait(90).state, provider.ledger(order)) == expected
    assert worker.alive


def test_a_garbage_collection_does_not_stop_a_worker_from_reading_redis(cluster):
    worker = cluster.worker()
    assert cluster.start("plain", "before").wait(60).state == "completed"
    assert cluster.app.control.broadcast("collect_garbage", reply=True, limit=1, timeout=60)
    for number in range(3):
        assert cluster.start("plain", f"after-{number}").wait(60).state == "completed"
    assert worker.alive


def test_a_message_lost_from_a_queue_that_never_empties_is_sent_again(cluster, provider):
    lost = cluster.start("plain", "lost")
    cluster.broker.flush(QUEUES)

    def keep_busy():
        while cluster.backlog() < 10:
            cluster.app.send_task("tests.nap", (0.05,))
        return lost.status().state == "completed"

    keep_busy()
    cluster.worker("--prefetch-multiplier", 1, concurrency=1)
    until(keep_busy)


def test_a_revoked_task_id_strands_no_run(cluster, provider):
    gate = provider.gate("reserve", "first")
    worker = cluster.worker(concurrency=1)
    cluster.start("plain", "first")
    gate.reached()
    run = cluster.start("plain")
    cluster.app.control.revoke(f"{run.id}:reserve:1")
    until(lambda: worker.said("flagged as revoked"))
    gate.open()
    assert run.wait(60).state == "completed"


def test_a_backlog_is_one_message_and_sweeps_do_not_pile_up(cluster, provider):
    cluster.sagas["queued"].start_many({"order_id": f"o-{n}"} for n in range(640))
    cluster.worker("-Q", "shipping")
    cluster.beat()
    until(lambda: cluster.backlog("celery"))
    cluster.swept_again(times=25)
    assert (cluster.backlog("inventory"), cluster.backlog("celery")) == (1, 1)


def test_a_message_delivered_six_times_runs_once(cluster, provider):
    run = cluster.start("queued")
    client = cluster.broker.client
    [raw] = client.lrange("inventory", 0, -1)

    def repeat(numbers):
        for number in numbers:
            message = json.loads(raw)
            message["properties"]["delivery_tag"] += str(number)
            client.lpush("inventory", json.dumps(message))

    gate = provider.gate("reserve", "o-1")
    repeat(range(3))
    worker = cluster.worker(concurrency=4)
    gate.reached()
    repeat([3])
    until(lambda: worker.output.count("is skipped") >= 4)
    gate.open()
    assert run.wait(60).state == "completed"
    repeat([4])
    until(lambda: worker.output.count("is skipped") >= 5)
    assert [len(provider.requests("o-1", call)) for call in SHIPPED] == [1, 1, 1, 1]
    assert events(run).count("claimed") == 4


@pytest.mark.parametrize("broker", ["redis", "rabbitmq", "folder"])
def test_malformed_and_unknown_messages_are_dropped(make_cluster, broker):
    cluster = make_cluster(broker=broker)
    worker = cluster.worker()
    other = cluster.start("keyed", "other")
    task, nobody = "sagas.plain.charge", "00000000-0000-7000-8000-000000000000"
    bad_arguments = [
        (),
        (1, 2, 3),
        ("\x00", "charge", 1),
        (other.id, "ship", 1),
        (other.id, "charge", "1"),
    ]
    for arguments in (*bad_arguments, (other.id, "charge", 1), (nobody, "charge", 1)):
        cluster.app.send_task(task, arguments)
    cluster.app.send_task("sagas.no.such_step", (nobody, "such_step", 1))
    with cluster.app.producer_or_acquire() as producer:
        producer.publish([[], {}, {}], routing_key="celery", headers={"task": task})
        producer.publish([[], {}, {}], routing_key="celery", headers={"task": "sagas.no.id"})
    garbage = ["", "not json", "[1]", '{"body": 1}']
    for number, content in enumerate(garbage):
        if broker == "redis":
            cluster.broker.client.lpush("celery", content)
        elif broker == "folder":
            (cluster.folder / f"embedded/broker/queues/_celery/{number}").write_text(content)
    dropped = len(bad_arguments) + 2 + (0 if broker == "rabbitmq" else len(garbage))
    until(lambda: worker.output.count("dropped a") >= dropped)
    assert cluster.start("plain").wait(60).state == "completed"
    assert other.wait(60).state == "completed"
    assert worker.output.count("dropped a") == dropped
    assert len(cluster.provider.requests("other", "charge")) == 1
    assert worker.alive
