import asyncio
from collections import Counter
from datetime import timedelta
from uuid import UUID

import pytest
from sqlalchemy import create_engine, text

import sagas
from sagas.testing import ExplorationFailed, Fault, Sandbox, context, explore, later, now
from tests.apps import orders, shapes
from tests.apps.across import definitions

ORDER = {"order_id": "o-1"}


class Ledger(Counter):
    """Stands in for the provider of the test sagas."""

    def __init__(self):
        self.keys_seen = set()

    def call(self, name, ctx, order_id, data=None, honours_key=False):
        if name.startswith("find_"):
            return (name[5:], ctx.idempotency_key) in self.keys_seen and "found"
        self[name] += not (honours_key and (name, ctx.idempotency_key) in self.keys_seen)
        self.keys_seen.add((name, ctx.idempotency_key))
        return name


@pytest.fixture
def world(monkeypatch):
    def fresh():
        ledger = Ledger()
        for module in (orders, shapes, definitions):
            monkeypatch.setattr(module, "call", ledger.call)
        return ledger

    return fresh


@pytest.mark.parametrize(
    ("fault", "state", "charges", "attempts"),
    [
        ("rejected", "failed", 0, 1),
        ("try_again", "completed", 1, 2),
        ("error_before", "completed", 1, 2),
        ("error_after", "completed", 1, 1),
        ("crash_before", "completed", 1, 2),
        ("crash_after", "completed", 1, 1),
        ("timeout", "completed", 1, 1),
        ("duplicate", "completed", 1, 1),
        ("cancel", "failed", 1, 1),
        (Fault.FREEZE, "manual_intervention", 2, 2),
    ],
)
def test_each_fault(sandbox, world, fault, state, charges, attempts):
    ledger = world()
    sandbox.inject("charge", fault)
    status = sandbox.run(orders.order_saga("kit", reconciled=True), ORDER)
    assert (status.state, ledger["charge"], status.steps["charge"].attempts) == (
        state,
        charges,
        attempts,
    )
    assert f"charge #1 FAULT {fault}" in " ".join(sandbox.timeline().split())


def test_application_code_starts_waits_and_repairs_as_it_does_for_real(sandbox, world):
    ledger, saga = world(), orders.order_saga("kit")
    sandbox.inject("charge", "crash_after")
    run = saga.start(ORDER)
    assert (saga.start(ORDER), saga.get("o-1"), sagas.get(run.id)) == (run, run, run)
    with pytest.raises(sagas.Conflict):
        saga.start(ORDER | {"cents": 1})
    with pytest.raises(TimeoutError):
        run.wait(5)
    assert asyncio.run(run.wait_async()).parked[0].operation == "charge"
    run.resolve("charge", sagas.Done("ch_1"))
    assert (run.wait().state, ledger["alert"], ledger["ship"]) == ("completed", 1, 1)


def test_days_pass_and_locks_and_pauses_hold(sandbox, world):
    world()
    defined, began = shapes.define(), now()
    run = defined["approved"].start(ORDER | {"at": began + timedelta(days=30)})
    sandbox.advance(timedelta(minutes=59))
    run.send("approval", {"by": "ann"})
    assert (run.wait().state, round((now() - began) / timedelta(days=1))) == ("completed", 30)
    defined["locked"].pause("last")
    first, second = (defined["locked"].start({"order_id": n, "accounts": ["a"]}) for n in "12")
    sandbox.finish()
    assert [each.run_id for each in second.status().blocked_by] == [first.id]
    defined["locked"].resume("last")
    assert second.wait().state == "completed"


def test_a_fake_provider_calls_its_webhook_later(sandbox, monkeypatch):
    def call(name, ctx, *_):
        if name == "charge":
            later(600, lambda: sagas.reply(ctx.idempotency_key, sagas.Done(7)))

    monkeypatch.setattr(definitions, "call", call)
    assert sandbox.run(definitions.webhook("kit", within=3600), ORDER).result("charge") == 7


@pytest.mark.parametrize("fault", ["error_after", "crash_after", "timeout"])
def test_an_atomic_step_is_rolled_back_with_its_fault(world, fault):
    world()
    database = create_engine("sqlite://")
    with database.begin() as connection:
        connection.execute(text("CREATE TABLE entries (order_id, cents)"))
    with Sandbox(database) as sandbox:
        sandbox.inject("debit", fault)
        assert sandbox.run(orders.atomic("kit", 60), ORDER).steps["debit"].attempts == 2
    with database.connect() as connection:
        assert connection.execute(text("SELECT cents FROM entries")).all() == [(-499,)]


def test_mistakes_in_a_test_are_loud(world):
    def misspelt():
        with Sandbox() as sandbox:
            sandbox.inject("chrage", "rejected")
            sandbox.run(orders.order_saga("kit"), ORDER)

    world()
    with pytest.raises(AssertionError, match=r"no run reached the fault chrage#1=.*charge#1"):
        misspelt()
    with pytest.raises(sagas.InvalidInput, match="Did you mean 'rejected'"):
        Sandbox().inject("charge", "reject")
    with pytest.raises(sagas.NotFound, match="has no participant"), Sandbox() as sandbox:
        sandbox.run(definitions.remote("kit"), ORDER)
    waits = shapes.saga("kit")
    waits.signal("approval")
    with pytest.raises(ExplorationFailed, match="give signals="):
        explore(waits, ORDER)


def test_a_handler_that_simply_fails_is_not_hidden_by_parking():
    saga = shapes.saga("kit")
    saga.step(name="a")(lambda: None).compensate(lambda: 1 / 0)
    with pytest.raises(ExplorationFailed, match=r"a\.compensate raised ZeroDivisionError"):
        explore(saga, ORDER)


def test_handlers_that_no_schedule_reaches_are_listed(world):
    report = explore(orders.order_saga("kit", pivot=True), ORDER, world=world, faults=1)
    assert report.unreached == ["ship.compensate"]
    assert report.parked["charge (unknown)"] == "charge#1=error_before"


def all_or_nothing(ledger, status):
    if status.state == "failed":
        assert all(
            ledger[name] == ledger[f"undo_{name}"]
            for name in ("first", "left", "middle", "right", "last", "inner", "innermost", "car")
        )
    if status.state == "completed":
        assert not any(name.startswith("undo") for name in +ledger)


@pytest.mark.parametrize("name", ["parallel", "fanned", "approved", "parent", "locked"])
def test_the_explorer_covers_the_wider_shapes(world, name):
    input = ORDER | {"guests": ["ann", "bo"], "car": True, "accounts": ["a"]}
    signals = {"approval": {"by": "ann"}} if name == "approved" else None
    options = {"world": world, "invariant": all_or_nothing, "signals": signals}
    report = explore(
        shapes.define()[name], input, faults=2 if name in ("approved", "locked") else 1, **options
    )
    assert report.unreached == []
    assert {"completed", "failed"} <= set(report.states)


def test_a_context_for_a_plain_call():
    ctx = context(attempt=2)
    assert (ctx.attempt, ctx.command_key[-2:], len(str(UUID(ctx.idempotency_key)))) == (2, ":2", 36)
    assert context(idempotency_key="mine", connection="c").connection == "c"
