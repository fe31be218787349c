import json
from contextlib import contextmanager
from secrets import token_hex

from kombu import Exchange, Queue

import sagas
from tests.support.cluster import reaches
from tests.support.waiting import until


@contextmanager
def listening(cluster, pattern):
    """Gives a function that waits for so many events, and returns them."""
    queue, heard = Queue(token_hex(6), Exchange("sagas.events", "topic"), pattern), []
    with cluster.app.connection_for_read() as connection:
        bound = queue(connection.default_channel)
        bound.declare()

        def hear(count):
            def enough():
                while message := bound.get(no_ack=True):
                    heard.append(json.loads(message.body))
                return len(heard) >= count

            until(enough)
            return heard

        yield hear
        bound.delete()


def test_events_hold_an_id_and_only_the_fields_that_are_listed(on_each_broker):
    cluster = on_each_broker
    cluster.provider.script("ship", "o-2", "reject")
    with listening(cluster, "remote.*") as hear:
        cluster.worker(concurrency=1), cluster.service()
        runs = [cluster.start("remote"), cluster.start("remote", "o-2")]
        completed, failed = sorted(hear(2), key=lambda each: each["type"])
    assert completed.pop("id") != failed["id"]
    assert completed.pop("time").endswith("Z")
    assert completed == {
        "type": "RemoteCompleted",
        "saga": "remote",
        "run_id": runs[0].id,
        "state": "completed",
        "sequence": 1,
        "data": {"order_id": "o-1", "reserve": "reserve-o-1"},
    }
    assert (failed["type"], failed["run_id"]) == ("RemoteFailed", runs[1].id)
    until(lambda: not cluster.waiting())


def test_a_reopened_run_says_so_again_and_no_field_is_listed_by_default(make_services):
    cluster = make_services("sqlite", "folder")
    with listening(cluster, "#") as hear:
        cluster.worker()
        run = cluster.start("webhook")
        until(lambda: run.status().steps["charge"].state == "accepted")
        key = run.status().steps["charge"].idempotency_key
        sagas.reply(key, sagas.Rejected("no"))
        sagas.reply(key, sagas.Done(7))
        reaches(run, "failed")
        heard = hear(2)
    assert [(each["type"], each["sequence"], each["data"]) for each in heard] == [
        ("WebhookFailed", 1, {}),
        ("WebhookFailed", 2, {}),
    ]
    assert heard[0]["id"] != heard[1]["id"]


def test_an_event_waits_in_the_outbox_while_the_broker_is_down(cluster):
    cluster.broker.stop()
    run = cluster.start("webhook")
    assert run.cancel().state == "failed"
    sweeper = cluster.worker(ready=False)
    until(lambda: sweeper.said("Cannot connect"))
    sweeper.kill()
    cluster.broker.start()
    with listening(cluster, "webhook.failed") as hear:
        cluster.worker()
        assert hear(1)[0]["run_id"] == run.id
