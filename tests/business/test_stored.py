"""Second tries, search and the order of work, on real databases and workers."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime

import pytest
from cryptography.fernet import Fernet
from pydantic import BaseModel

import sagas
from sagas import Conflict, InvalidInput, Rejected
from tests.apps import business
from tests.business.conftest import JOB, new_saga
from tests.support.cluster import Cluster
from tests.support.waiting import until


class Business(Cluster):
    def configure(self, **config):
        super().configure(**config)
        self.module, self.sagas = "tests.apps.business_worker", business.define()

    def noted(self):
        path = self.folder / "order"
        return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def cluster(make_cluster, database):
    return make_cluster(database, kind=Business)


def keys(runs):
    return [each.key for each in runs]


def test_a_double_click_makes_one_second_try(cluster):
    saga, ids = cluster.sagas["fair"], []
    for tenant in "abc":
        with ThreadPoolExecutor(8) as pool:
            given = {"key": "k", "tenant": tenant}
            runs = list(pool.map(lambda given: saga.start(given, again=True), [given] * 16))
        assert (set(runs), sum(run.created for run in runs)) == ({saga.get("k")}, 1)
        with pytest.raises(Conflict):
            saga.start(JOB, again=True)
        ids.insert(0, runs[0].id)
        assert runs[0].cancel().state == "failed"
    assert [each.id for each in saga.runs(key="k")] == ids
    assert (saga.start(given).id, json.loads(cluster.cli("show", "k", "--json").stdout)["id"]) == (
        ids[0],
    ) * 2
    saga.get("k").erase()
    assert all(sagas.get(each).status().pruned for each in ids)
    assert [run.created for run in saga.start_many([JOB, JOB, {"key": "j"}], again=True)] == [
        1,
        0,
        1,
    ]


def test_a_second_try_has_new_keys_and_children_of_its_priority(sandbox, calls):
    child, saga = new_saga("child"), new_saga()
    child.step(name="charge")(
        lambda ctx: calls.append(ctx.idempotency_key) or (Rejected() if len(calls) == 1 else None)
    )
    saga.add(child)
    assert sandbox.run(saga, JOB).state == "failed"
    assert saga.start(JOB, again=True, priority=1).wait().state == "completed"
    assert (len(set(calls)), child.get("k").status().priority) == (2, 1)
    assert not saga.start(JOB, again=True).created


def test_runs_are_found_by_every_filter(cluster):
    saga = cluster.sagas["fair"]
    saga.start_many(
        {"key": f"k{n}", "tenant": "ab"[n % 2], "tags": [f"t{n % 3}", " "]} for n in range(250)
    )
    cluster.sagas["dunning"].start({"key": "k0", "tenant": "a"})
    saga.get("k6").cancel()
    newest_first = [f"k{n}" for n in reversed(range(250))]
    assert (
        keys(saga.runs()) == keys(saga.runs(since=date(2020, 1, 1), newer_than=600)) == newest_first
    )
    assert keys(saga.runs(tenant="b")) == newest_first[::2]
    assert keys(saga.runs(tenant="a", tags="t0")) == newest_first[3::6]
    assert keys(saga.runs(tenant="a", state=["failed", "completed"])) == ["k6"]
    assert keys(saga.runs(search="k24")) == [*newest_first[:10], "k24"]
    assert (
        keys(saga.runs(search="K24"))
        == keys(saga.runs(until=datetime(2020, 1, 1, tzinfo=UTC)))
        == []
    )
    listed = cluster.cli(
        "list", "--label", "tenant=a", "--key", "k0", "--since", "2020-01-01", "--json"
    )
    assert [each["saga"] for each in json.loads(listed.stdout)["runs"]] == ["dunning", "fair"]
    assert "Did you mean 'tenant'" in cluster.cli("list", "--label", "tenants=a").stderr

    async def listed_async():
        return [each.key async for each in saga.runs()]

    assert asyncio.run(listed_async()) == newest_first
    saga.get("k6").erase()
    assert cluster.sql(f"SELECT * FROM sagas_labels WHERE run_id = '{saga.get('k6').id}'") == []


@pytest.mark.parametrize(
    "bad",
    [
        {"tenant": None},
        {"tenants": "a"},
        {"state": "done"},
        {"state": []},
        {"since": datetime(2020, 1, 1)},
        {"search": ""},
    ],
)
def test_a_bad_filter_is_an_error_and_not_every_run(sandbox, bad):
    with pytest.raises(InvalidInput):
        new_saga(labels=["tenant"]).runs(**bad)


def test_the_parts_of_a_key_are_found_as_typed(cluster):
    class Line(BaseModel):
        shop: str
        number: int

    saga = sagas.Saga("lines", input=Line, key=("shop", "number"))
    saga.step(name="a")(lambda: None)
    first, second = saga.start_many([{"shop": "café", "number": 17}, {"shop": "b c", "number": 2}])
    for typed in ("café", "caf", "17", "café/17", "café, 17", "café 1", '["café", "17"]'):
        assert list(saga.runs(search=typed)) == [first]
    assert list(saga.runs(number=2)) == list(saga.runs(search="b c, 2")) == [second]


def test_priority_goes_first_and_tenants_take_turns(cluster):
    saga = cluster.sagas["fair"]
    for tenant in ("big", "large"):
        saga.start_many({"key": f"{tenant}{n}", "tenant": tenant} for n in range(600))
    saga.start({"key": "last", "tenant": "patient"}, priority=5)
    saga.start({"key": "urgent", "tenant": "big"}, priority=1)
    saga.start_many({"key": tenant, "tenant": tenant} for tenant in "abc")
    cluster.worker("-Q", "celery", pool="solo")
    until(lambda: not cluster.sql("SELECT 1 FROM sagas_work WHERE queue = 'celery' LIMIT 1"))
    cluster.worker("-Q", "payments", pool="solo")
    order = until(lambda: len(noted := cluster.noted()) == 1205 and noted)
    assert (order[0], order[-1]) == ("urgent", "last")
    assert max(map(order.index, ("a", "b", "c", "big0", "large0"))) < 300


def test_tenants_take_turns_at_a_limit_in_the_sandbox(sandbox, calls):
    saga = new_saga(fair_by="tenant")
    saga.step(name="a", rate_limit="1/m")(lambda key: calls.append(key))
    saga.start_many({"key": key, "tenant": key[0]} for key in ("a1", "a2", "a3", "b1"))
    saga.start({"key": "c1"}, priority=1)
    sandbox.finish()
    assert calls == ["c1", "a1", "b1", "a2", "a3"]


def test_a_whole_process_on_workers_keeps_its_secrets(cluster):
    worker = cluster.worker()
    run = cluster.sagas["dunning"].start(JOB)
    until(lambda: run.status().steps["collect"].progress == (1, 4))
    (cluster.folder / "go").touch()
    until(lambda: run.status().steps["collect"].round == 2)
    assert "round 2 of 2, progress 1 of 4" in cluster.cli("show", "k").stdout
    assert cluster.cli("wake", "k").returncode == 0
    assert run.wait(60).failure.code == "timeout"
    assert cluster.noted() == ["voided tok_secret"]
    stored = cluster.sql("SELECT * FROM sagas_runs") + cluster.sql("SELECT * FROM sagas_operations")
    assert "tok_secret" not in repr(stored) + worker.output

    new = Fernet.generate_key().decode()
    cluster.configure(saga_secret_keys=[new, *cluster.config["saga_secret_keys"]])
    assert "Encrypted 4 values" in cluster.cli("rekey").stdout
    cluster.configure(saga_secret_keys=[new])
    status = sagas.get(run.id).status()
    assert status.failure.data == status.steps["collect"].data["secret"] == status.input.card
