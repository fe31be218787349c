"""What Flower, the logs, the broker and the database show, and what they must not."""

import json
import re
from base64 import b64decode
from urllib.request import ProxyHandler, build_opener

import pytest

from sagas.store.tables import metadata
from tests.support.cluster import events
from tests.support.processes import free_port
from tests.support.waiting import until

CARD, ADDRESS = "tok_4242secret", "12 Private Lane"


def start_flower(cluster):
    port = free_port()
    cluster.celery(
        "flower", "--address=127.0.0.1", f"--port={port}", FLOWER_UNAUTHENTICATED_API="1"
    )

    def get(path):
        try:
            with build_opener(ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/api/{path}"
            ) as reply:
                return json.load(reply)
        except OSError:
            return {}

    # Flower switches the workers' events on by itself.
    until(
        lambda: any("Events of group {task} enabled" in each.output for each in cluster.processes)
    )
    until(lambda: any(get("workers?status=1").values()))
    return get


@pytest.mark.parametrize(
    ("broker", "pool"), [("redis", "prefork"), ("rabbitmq", "threads"), ("folder", "prefork")]
)
def test_flower_shows_every_step_under_its_run(make_cluster, broker, pool):
    cluster = make_cluster(broker=broker)
    cluster.provider.script("charge", "o-1", "lose_reply")
    cluster.provider.script("ship", "o-1", "reject")
    worker = cluster.worker(pool=pool)
    flower = start_flower(cluster)
    run = cluster.start("reconciled")
    assert run.wait(60).state == "failed"
    expected = {
        "reserve": "SUCCESS",
        "charge": "FAILURE",
        "charge.reconcile": "SUCCESS",
        "ship": "FAILURE",
        "charge.compensate": "SUCCESS",
        "reserve.compensate": "SUCCESS",
    }
    wanted = {
        f"{run.id}:{name}:1": (f"sagas.reconciled.{name}", state, run.id)
        for name, state in expected.items()
    }

    def shown():
        tasks = flower("tasks").items()
        return {
            id: (task["name"], task["state"], task["root_id"])
            for id, task in tasks
            if task["name"] != "sagas.wake"
        }

    until(lambda: shown() == wanted)
    assert worker.output.count("] received") < len(wanted)  # the others ran in place
    batch = cluster.sagas["keyed"].start_many({"order_id": f"b-{n}"} for n in range(3))
    tasks = {f"{run.id}:charge:1": ("sagas.keyed.charge", "SUCCESS", run.id) for run in batch}
    until(lambda: shown().items() >= tasks.items())
    everything = json.dumps([flower("tasks"), flower("workers?refresh=1")])
    hidden = (CARD, ADDRESS, "no reply to", *cluster.config["saga_secret_keys"])
    assert not [text for text in hidden if text in everything]


def test_a_card_token_is_nowhere_in_clear(make_cluster):
    cluster = make_cluster()
    cluster.configure(result_backend=cluster.broker.url, result_extended=True)
    provider = cluster.provider
    provider.script("charge", "o-1", "busy", "drop", "reject")
    provider.script("ship", "o-2", "lose_reply")
    runs = [cluster.start("queued", order, card=CARD) for order in ("o-1", "o-2")]
    queued = [json.loads(raw) for raw in cluster.broker.client.lrange("inventory", 0, -1)]
    in_broker = str(queued) + str([b64decode(message["body"]) for message in queued])
    worker = cluster.worker("-l", "debug")
    assert [run.wait(60).state for run in runs] == ["failed", "completed"]
    assert provider.requests("o-1", "charge")[0].data == CARD

    stored = str([cluster.sql(f"SELECT * FROM {table}") for table in metadata.tables])
    shown = "".join(cluster.cli("show", run.id, "--payloads").stdout for run in runs)
    assert ADDRESS in stored
    assert ADDRESS in shown
    assert CARD not in stored + shown
    assert runs[0].id in in_broker
    for text in (CARD, ADDRESS, "no reply to", "declined:", "charge-o-2"):
        assert text not in in_broker + worker.output
    assert cluster.broker.client.keys("celery-task-meta-*") == []


def test_each_transition_is_one_log_line(cluster, provider):
    provider.script("charge", "o-1", "busy", "reject")
    worker = cluster.worker()
    run = cluster.start("plain")
    assert run.wait(60).state == "failed"
    until(lambda: worker.said("event=failed"))
    pattern = rf"run={run.id} saga=plain step=(\S+) attempt=(\S+) event=(\S+) state=(\S+)\n"
    until(lambda: len(re.findall(pattern, worker.output)) == len(events(run)) - 1)
    assert sorted(re.findall(pattern, worker.output)) == sorted(
        (each.operation or "-", str(each.attempt or "-"), each.event, each.state)
        for each in run.status().history[1:]
    )


def test_steps_on_one_queue_share_a_message_unless_rate_limited(cluster):
    worker = cluster.worker()
    cluster.app.control.rate_limit("sagas.keyed.ship", "1000/s", reply=True, limit=1, timeout=30)
    assert {cluster.start("keyed", f"o-{n}").wait(60).state for n in range(5)} == {"completed"}
    received = re.findall(r"Task sagas\.keyed\.(\w+)\[\S+\] received", worker.output)
    assert received.count("ship") >= 5
    assert received.count("charge") == 0


def test_flower_shows_the_coordinator_once_in_many_sweeps(cluster):
    worker = cluster.worker()
    flower = start_flower(cluster)
    cluster.beat()
    until(lambda: worker.output.count("Task sagas.coordinate") > 15)
    [shown] = until(lambda: flower("tasks?taskname=sagas.coordinate&state=SUCCESS")).keys()
    assert list(flower("tasks")) == [shown]
