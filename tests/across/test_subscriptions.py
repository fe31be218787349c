"""Services with one app name, module and queue, and the versions of each."""

from unittest.mock import patch

import pytest
from pydantic import BaseModel

import sagas
from sagas.runtime import registry, subscribing


class Placed(BaseModel):
    order_id: str


class Paid(BaseModel):
    pass


class Failed(BaseModel):
    pass


def tell() -> None: ...


def pay() -> Paid: ...


@pytest.fixture
def cluster(make_cluster):
    with patch.dict(registry.sagas, clear=True):
        yield make_cluster("sqlite", "folder")


def code(cluster, retired=(), **subscribers):
    cluster.configure()
    flow = sagas.Flow("shared", starts=Placed, key="order_id", completes=Paid, fails=Failed)
    for name, handler in subscribers.items():
        step = flow.subscribe(Placed, name=name)(handler)
        if name in retired:
            flow.retire(step)
    return flow


def deploy(cluster, **options):
    flow = code(cluster, **options)
    subscribing.register(cluster.engine)
    return flow


def of_a_new_run(cluster, flow):
    run = flow.emit(Placed(order_id=cluster.engine.new_run_id()))
    return set(cluster.engine.load(run.id).run.plan.positions)


def as_in_0_1_0(cluster):
    cluster.sql("UPDATE sagas_subscriptions SET owner = json_extract(owner, '$.place')")


@pytest.mark.parametrize("upgraded", [False, True])
def test_services_keep_each_others_subscribers(cluster, upgraded):
    deploy(cluster, mail=tell)
    if upgraded:
        as_in_0_1_0(cluster)
    else:  # even before its worker has started
        assert of_a_new_run(cluster, code(cluster, audit=tell)) == {"mail", "audit"}
    deploy(cluster, audit=tell, charge=pay)
    flow = deploy(cluster, mail=tell)
    assert of_a_new_run(cluster, flow) == {"mail", "audit", "charge"}
    assert subscribing.once_ours(cluster.engine, flow) == {"mail"}


@pytest.mark.parametrize("upgraded", [False, True])
def test_a_run_never_has_both_names_of_a_renamed_subscriber(cluster, upgraded):
    old, new = {"charge": pay}, {"charge": pay, "collect": pay, "retired": ["charge"]}
    deploy(cluster, **old)
    if upgraded:
        as_in_0_1_0(cluster)
    with pytest.raises(sagas.DefinitionError, match="--remove charge"):
        deploy(cluster, collect=pay)
    assert of_a_new_run(cluster, code(cluster, collect=pay)) == {"charge"}
    assert of_a_new_run(cluster, code(cluster, **new)) == {"charge"}
    assert of_a_new_run(cluster, deploy(cluster, **new)) == {"collect"}
    assert of_a_new_run(cluster, code(cluster, **old)) == {"collect"}
    assert of_a_new_run(cluster, deploy(cluster, **old)) == {"charge"}


@pytest.mark.parametrize("other", ["app", "module", "queue", "event"])
def test_a_name_that_another_service_has_is_refused(cluster, monkeypatch, other):
    deploy(cluster, notify=tell)
    subscriptions = cluster.engine.store.subscriptions
    recorded = subscriptions.of("shared")
    flow = code(cluster)
    if other == "app":
        monkeypatch.setattr(cluster.engine.app, "main", "mail")
    options = {"queue": "mail"} if other == "queue" else {}
    step = flow.subscribe(Paid if other == "event" else Placed, name="notify", **options)(tell)
    if other == "module":
        step.module = "mail"
    both = f"{recorded[0].owner.place}` on Placed, .*(mail|Paid).*--remove notify"
    with pytest.raises(sagas.DefinitionError, match=both):
        subscribing.register(cluster.engine)
    assert subscriptions.of("shared") == recorded
    subscriptions.remove("shared", "notify")
    subscribing.register(cluster.engine)
    assert len(subscriptions.of("shared")) == 1
