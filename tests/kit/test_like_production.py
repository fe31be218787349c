"""The sandbox runs the production executor and store, so it cannot disagree with them."""

import pytest
from pydantic import create_model
from sqlalchemy import create_engine, event, text

import sagas
from sagas import Context, Retry, Saga
from sagas.testing import Sandbox
from tests.apps.orders import Order


def saga_with(handler, **options):
    saga = Saga("like_production", input=Order, key="order_id")
    saga.step(name="act", **options)(handler)
    return saga


def test_an_atomic_step_whose_commit_fails_is_not_done(tmp_path):
    database = create_engine(f"sqlite:///{tmp_path}/shop.db")
    event.listen(database, "connect", lambda raw, _: raw.execute("PRAGMA foreign_keys = ON"))
    with database.begin() as connection:
        connection.execute(
            text("CREATE TABLE a (id PRIMARY KEY, b REFERENCES a DEFERRABLE INITIALLY DEFERRED)")
        )

    def act(ctx: Context) -> None:
        ctx.connection.execute(text("INSERT INTO a VALUES (1, 2)"))

    with Sandbox(database=database) as sandbox:
        status = sandbox.run(saga_with(act, atomic=True, retry=Retry(2)), {"order_id": "o-1"})
    assert (status.state, status.steps["act"].attempts) == ("failed", 2)


def test_a_rate_limit_holds_on_the_virtual_clock(sandbox):
    saga = saga_with(lambda: None, rate_limit="2/m")
    runs = saga.start_many({"order_id": f"o-{n}"} for n in range(5))
    claims = [each.at for run in runs for each in run.wait(600).history if each.event == "claimed"]
    assert [round((at - claims[0]).total_seconds()) for at in claims] == [0, 0, 60, 60, 120]


def test_a_run_can_be_erased(sandbox):
    saga = saga_with(lambda: None)
    sandbox.run(saga, {"order_id": "o-1"})
    saga.get("o-1").erase()
    assert saga.get("o-1").status().pruned


@pytest.mark.parametrize("part", ["results", "steps", "history"])
def test_a_status_from_before_an_erasure_gives_no_empty_parts(sandbox, part):
    saga = sagas.Saga("wide", input=create_model("Wide", id=str, items=list[int]), key="id")
    saga.step(name="double", each={"item": "items"})(lambda item: 2 * item)
    status = sandbox.run(saga, {"id": "o-1", "items": list(range(40))})
    saga.get("o-1").erase()
    for _ in range(2):
        with pytest.raises(sagas.NotFound, match="erased or pruned after this status was read"):
            getattr(status, part)


@pytest.mark.parametrize(
    ("error", "state"), [(ConnectionResetError, "completed"), (KeyError, "manual_intervention")]
)
def test_default_retries_outlast_an_outage_but_not_a_bug(sandbox, error, state):
    def act(ctx: Context) -> None:
        if ctx.attempt <= 15:
            raise error

    assert sandbox.run(saga_with(act, idempotent=True), {"order_id": "o-1"}).state == state
