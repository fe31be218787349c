"""The explorer finds each planted bug, and passes the saga once it is corrected."""

from collections import Counter
from datetime import timedelta

import pytest
from pydantic import BaseModel

from sagas import Context, Done, NotDone, Saga
from sagas.testing import ExplorationFailed, explore, now


class Order(BaseModel):
    order_id: str


class World:
    """A card processor that ignores keys unless told otherwise, a warehouse and a carrier."""

    def __init__(self, honours_keys=False, lag=0):
        self.honours_keys, self.lag = honours_keys, timedelta(seconds=lag)
        self.charges, self.counts, self.keys = {}, Counter(), set()

    def once(self, what, key):
        self.counts[what] += (what, key) not in self.keys
        self.keys.add((what, key))

    def charge(self, key):
        self.counts["charge"] += not (self.honours_keys and key in self.charges)
        self.charges.setdefault(key, now())

    def shows(self, key):
        return key in self.charges and now() >= self.charges[key] + self.lag


def invariant(world, status):
    counts = world.counts
    assert max(counts.values(), default=0) <= 1, f"an effect happened twice: {dict(counts)}"
    if status.state == "completed":
        assert +counts == Counter(["reserve", "charge", "ship"])
    if status.state == "failed":
        standing = counts["reserve"] - counts["release"], counts["charge"] - counts["refund"]
        assert (*standing, counts["ship"]) == (0, 0, 0), f"effects stand: {dict(+counts)}"


def explored(bug, **options):
    saga, worlds = Saga("planted", input=Order, key="order_id"), []
    keyed = bug in ("declared_idempotent", "command_key", "none_and_keyed")

    def world():
        worlds[:] = [World(keyed and bug != "declared_idempotent", lag=90)]
        return worlds[0]

    @saga.step(idempotent=True)
    def reserve(ctx: Context) -> None:
        worlds[0].once("reserve", ctx.idempotency_key)

    if bug != "missing_compensation":

        @reserve.compensate(idempotent=True)
        def release(ctx: Context) -> None:
            worlds[0].once("release", ctx.idempotency_key)

    @saga.step(idempotent=keyed, settle=60 if bug == "lag" else 120)
    def charge(ctx: Context) -> None:
        worlds[0].charge(ctx.command_key if bug == "command_key" else ctx.idempotency_key)

    if not keyed:

        @charge.reconcile
        def find_charge(ctx: Context) -> Done[None] | NotDone:
            key = ctx.run_id if bug == "wrong_lookup" else ctx.idempotency_key
            return Done() if worlds[0].shows(key) else NotDone()

    @charge.compensate(idempotent=True)
    def refund(ctx: Context) -> None:
        worlds[0].once("refund", object() if bug == "refund_twice" else ctx.idempotency_key)

    @saga.step(idempotent=True, pivot=bug != "no_pivot")
    def ship(ctx: Context) -> None:
        worlds[0].once("ship", ctx.idempotency_key)

    return explore(saga, {"order_id": "o-1"}, world=world, invariant=invariant, **options)


@pytest.mark.parametrize(
    ("bug", "schedule"),
    [
        ("declared_idempotent", "charge#1=error_after"),
        ("command_key", "charge#1=error_after"),
        ("missing_compensation", "reserve#1=cancel"),
        ("refund_twice", "charge#1=cancel charge.compensate#1=error_after"),
        ("wrong_lookup", "charge#1=error_after"),
        ("no_pivot", "ship#1=cancel"),
        ("lag", "charge#1=error_after"),
    ],
)
def test_a_planted_bug_is_found_with_a_shortest_schedule_that_replays(bug, schedule):
    with pytest.raises(ExplorationFailed) as found:
        explored(bug)
    assert found.value.schedule == schedule
    assert f"only={schedule!r}" in str(found.value)
    assert found.value.timeline.count("FAULT") == len(schedule.split())
    with pytest.raises(ExplorationFailed) as again:
        explored(bug, only=schedule)
    assert str(again.value) == str(found.value)


@pytest.mark.parametrize("corrected", ["none", "none_and_keyed"])
def test_the_corrected_saga_passes(corrected):
    report = explored(corrected)
    assert report.unreached == []
    assert set(report.states) == {"completed", "failed", "manual_intervention"}


@pytest.mark.parametrize("style", ["local", "remote", "choreography"])
def test_the_reference_shop_passes_in_each_style(style, make_cluster):
    """In a process of its own, as each style defines a saga named order."""
    cluster = make_cluster("sqlite", "folder")
    output = cluster.python("tests.kit.explore_shop", style, SHOP_DATA=str(cluster.folder))
    assert "Never reached: " in output
    assert " completed, " in output
