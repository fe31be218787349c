"""What every interface says of one run."""

import time
from datetime import date
from typing import Any

import pytest

import sagas
from sagas import NotDone, Rejected, Retry, TryAgain
from sagas.console import actions
from sagas.console.admin_service import AdminService
from sagas.console.layout import layout
from sagas.console.paging import Window
from sagas.runtime import registry
from sagas.store.leases import Capabilities
from tests.apps import incidents
from tests.apps.incidents import HOSTILE, add, new, settled
from tests.operators.conftest import TOKENS, Dashboard, cli
from tests.support.waiting import until


def view(run, **options):
    return AdminService().view(run, **options)


def kinds(run):
    return [each.kind for each in view(run).waiting]


def effects(run):
    return {each.outcome or each.verb: each.effect for each in view(run).repairs}


def seconds_left(sandbox, wait):
    return round((wait.until - sandbox.now).total_seconds())


def test_a_queue_without_a_worker_is_named_at_once(make_cluster):
    cluster = make_cluster("sqlite", "folder", **TOKENS, saga_lease=300)
    run, site = cluster.start("plain"), Dashboard(cluster)
    said = "reserve waits for a worker on the queue celery: no live worker reads that queue."
    assert said in cli("show o-1")
    assert said in site(f"/runs/{run.id}").text
    shown = site("/api/runs/o-1").json
    assert (shown["waits"], shown["waiting"][0]["kind"]) == ([said], "worker")


def test_a_backlog_is_told_from_a_missing_worker(make_cluster):
    cluster = make_cluster(saga_lease=30)
    gate = cluster.provider.gate("reserve", "first")
    cluster.worker(pool="threads", concurrency=1)
    first = cluster.start("plain", "first")
    gate.reached()
    behind = [cluster.start("plain", f"o-{n}") for n in range(3)]
    until(lambda: kinds(behind[-1]) == ["backlog"])
    assert "a free worker on the queue celery, with 2 more ready" in view(behind[-1]).waits[0]
    assert kinds(first) == ["attempt"]


@pytest.mark.parametrize(
    ("limit", "said"),
    [({"rate_limit": "1/h"}, "rate_limit of 1 in 3600 s"), ({"max_in_flight": 1}, "flight of 1")],
)
def test_a_limit(make_cluster, limit, said):
    cluster = make_cluster("sqlite", "folder", saga_lease=300)
    saga = new("limited")
    add(saga, "call", **limit)
    run, task = saga.start({"order_id": "o-1"}), "sagas.limited.call"
    store = cluster.engine.store
    store.leases.renew("w", [], [], Capabilities(["celery"], [task]), {})
    assert kinds(run) == ["backlog"]
    store.limits.room(task, cluster.engine.task(task).policy)
    taken = time.time() if "rate_limit" in limit else 1e15
    cluster.sql(f"UPDATE sagas_limits SET taken_at = {taken} RETURNING 1")
    [wait] = view(run).waiting
    assert (wait.kind, bool(wait.until)) == ("limit", "rate_limit" in limit)
    assert said in wait.text


def test_each_wait_for_a_time_says_until_when(sandbox):
    retrying, delayed = new("retrying"), new("delayed")

    @retrying.step(retry=Retry(5))
    def call() -> None:
        raise TryAgain(after=90)

    add(delayed, "later", delay=500)
    expected = [
        (settled(sandbox, retrying), "retry", 90),
        (settled(sandbox, delayed), "timer", 500),
        (incidents.rounds(sandbox), "round", 3600),
        (incidents.accepted(sandbox), "reply", 600),
        (incidents.approval(sandbox), "signal", 3600),
        (incidents.flow(sandbox, parks=False), "event", 3600),
    ]
    for run, kind, seconds in expected:
        wait = view(run).waiting[0]
        assert (wait.kind, seconds_left(sandbox, wait)) == (kind, seconds)
        assert f"{wait.until:%H:%M:%S} UTC" in wait.text
    assert kinds(expected[4][0]) == ["signal", "deadline"]


def test_settle(sandbox):
    saga = new("settling")

    @saga.step(settle=300)
    def charge() -> None:
        raise TimeoutError

    charge.reconcile(lambda: NotDone())
    run = settled(sandbox, saga)
    sandbox.advance(10)
    [wait] = view(run).waiting
    assert (wait.kind, "settle" in wait.text) == ("settle", True)
    assert 0 < seconds_left(sandbox, wait) <= 290


def test_a_lock_a_child_and_a_pause(sandbox):
    holder, waiter = incidents.locked(sandbox)
    assert [(each.kind, each.run) for each in view(waiter).waiting] == [("lock", holder.id)]
    parent, child = new("outer"), new("inner")
    add(child, "call")
    parent.add(child)
    child.pause("call", "outage", "ann")
    [wait] = view(settled(sandbox, parent)).waiting
    assert wait.kind == "child"
    assert view(sagas.get(wait.run)).waits == ["call was paused by ann: outage."]


def test_a_fan_out_counts_what_became_of_each_item(sandbox):
    run = incidents.fan_out(sandbox)
    [items] = view(run).fan_outs
    undone = sum(e.event == "done" and "compensate" in e.operation for e in run.status().history)
    assert items.counts == {"failed": 1, "compensated": undone, "skipped": 199 - undone}
    assert (items.rows[0].name, items.rows[0].value) == ("room[187]", "")
    assert view(run, payloads=True).fan_outs[0].rows[0].value == f'guest="{HOSTILE}"'
    assert [row.state for row in view(run).operations.rows] == ["compensated", "skipped"]


@pytest.mark.parametrize(
    ("options", "summary"),
    [
        ({"best_effort": True}, "1 failed, 199 done"),
        ({"fallback": True}, "1 done by hostel, 199 done"),
    ],
)
def test_so_does_one_that_completes(sandbox, options, summary):
    [items] = view(incidents.fan_out(sandbox, **options)).fan_outs
    assert (items.summary, items.rows[0].name) == (summary, "room[187]")


def test_an_items_secret_stays_masked(sandbox):
    saga = new("pins")
    saga.step(name="check", each={"pin": "pins"})(lambda pin: None)
    [items] = view(settled(sandbox, saga, pins=["1234"]), payloads=True).fan_outs
    assert items.rows[0].value == 'pin="**********"'


def test_the_pages_of_a_run_hold_everything_once(sandbox):
    run = incidents.fan_out(sandbox, best_effort=True)
    whole = view(run)
    assert (len(whole.steps[0].items), whole.history) == (200, run.status().history)
    pages = [view(run, window=Window(n, 1, n)) for n in range(1, 11)]
    assert len({row.name for each in pages for row in each.fan_outs[0].rows}) == 200
    pages = pages[: pages[0].history_paging.pages]
    assert [entry for each in reversed(pages) for entry in each.history] == whole.history
    assert sum(len(each.attempts) for each in pages) == len(whole.attempts)


def test_show_has_pages(sandbox, monkeypatch):
    monkeypatch.setattr(registry, "installed", registry.current)
    incidents.fan_out(sandbox, best_effort=True)
    first = cli("show o-1")
    assert "Items of room: 1 failed, 199 done" in first
    assert "1 to 20 of 200. Add --items-page 2 or --all for more." in first
    assert ("guest-" in first, len(first.splitlines()) < 90) == (False, True)
    assert 'guest="guest-19"' in cli("show o-1 --items-page 2 --payloads")
    assert "--all" not in cli("show o-1 --all")
    assert len(cli("show o-1 --json --history-page 2")["history"]) == 50
    assert len(cli("show o-1 --json")["history"]) > 400
    cli("show o-1 --all --items-page 2", code=2)


@pytest.mark.parametrize(
    ("reason", "note"),
    [("declined", "declined [no_funds]"), ("CardError (402, no_funds)",) * 2],
)
def test_a_code_is_shown_once(sandbox, reason, note):
    saga = new("coded")
    saga.step(name="charge")(lambda: Rejected(reason, code="no_funds"))
    assert [row.note for row in view(settled(sandbox, saga)).operations.rows] == [note]


def test_a_parent_names_its_child_and_no_key(sandbox):
    shown = view(incidents.children(sandbox, 1))
    [parked], [row] = shown.parked, shown.fan_outs[0].rows
    assert (parked.idempotency_key, row.idempotency_key) == (None, None)
    assert sagas.get(parked.child).status().parent == shown.id
    assert (row.state, shown.fan_outs[0].summary) == ("parked", "1 parked")
    assert "retry" not in {each.verb for each in shown.repairs}


def test_a_repair_says_what_the_core_will_do(sandbox):
    run = incidents.lost_charge(sandbox)
    assert "not settled yet" in view(run).repairs[1].obstacle
    said = effects(run)
    assert said.keys() == {"done", "not-done", "rejected", "finish", "cancel"}
    assert said["done"].endswith("The run will go on with ship.")
    assert said["not-done"].startswith("charge will be sent again.")
    assert "reserve will be undone. email cannot be undone, and will stay done." in said["rejected"]
    assert "The run will stay parked at charge." in said["cancel"]

    run.cancel()
    sandbox.advance(60)
    said = effects(run)
    assert said["not-done"].startswith("charge will not be sent again.")
    assert "reserve, charge will be undone." in said["done"]
    assert view(run).operations.rows[-1].state == "skipped"
    run.resolve("charge", NotDone())
    assert run.wait().steps["charge"].attempts == 1


def test_a_cancel_promises_no_undoing_without_a_compensation(sandbox):
    saga = new("plain")
    add(saga, "email", undone=False)
    saga.signal("go")
    assert effects(settled(sandbox, saga))["cancel"] == (
        "No compensation will be sent. email cannot be undone, and will stay done. "
        "The run will end as failed."
    )


def test_the_effects_of_the_other_verbs(sandbox):
    said = effects(incidents.rounds(sandbox))
    assert said["wake"] == "The run will go on with collect."
    assert said["finish"].endswith("nothing will be undone. thank will be skipped.")
    assert "transfer will be voided" in effects(incidents.accepted(sandbox))["cancel"]
    said = effects(incidents.unknown_round(sandbox))
    assert said["again"].startswith("Round 2 of poll will begin, under a new key.")
    assert "ship will be skipped." in said["finish"]


def test_finishing_names_the_children_that_it_cuts_short_and_what_it_gives_up(sandbox):
    parent, child, retrying = new("outer"), new("inner"), new("retrying")
    add(child, "call", delay=500)
    parent.add(child, each={"order_id": "guests"})
    run = settled(sandbox, parent, guests=["a", "b"])
    assert view(run).waits[0].endswith("1 more of inner, each with its own run.")
    assert effects(run)["finish"].startswith("inner (2 items) will be told to finish early too.")

    @retrying.step(retry=Retry(5))
    def call() -> None:
        raise TryAgain(after=90)

    assert effects(settled(sandbox, retrying))["finish"].startswith("call will be left not done.")


def test_a_pager_says_why_it_has_fewer_items_than_the_counts(sandbox):
    saga = new("rooms")

    @saga.step(each={"guest": "guests"}, concurrency=25)
    def room(guest: str) -> sagas.Accepted:
        return sagas.Accepted(within=600)

    run = settled(sandbox, saga, guests=list(map(str, range(30))))
    shown = layout(AdminService(), run, {}, may_repair=False, payloads=False, sent={}, refusal="")
    assert shown.tables[-1][2].text == "1 to 20 of 25 that have begun"


def test_a_late_success_beside_its_fallback_can_stand_or_be_undone_by_hand(sandbox):
    saga = new("twice")

    @saga.step(settle=0)
    def card(ctx: sagas.Context) -> sagas.Accepted | None:
        return sagas.Accepted(within=1)

    @card.fallback
    def cash() -> None: ...

    saga.signal("go")
    run = settled(sandbox, saga)
    sandbox.advance(60)
    run.resolve("card", Rejected("not found"))
    sandbox.advance(0)
    sagas.reply(run.status().steps["card"].idempotency_key, sagas.Done())
    labels = [each.label for each in view(run).repairs if each.cause == "superseded"]
    assert labels == ["Mark card as undone by hand (attempt 1)", "Let card stand (attempt 1)"]


@pytest.mark.parametrize(
    ("kind", "field", "typed", "value"),
    [
        (str, "text", '"quoted"', '"quoted"'),
        (int | None, "number", " ", None),
        (bool, "choice", "false", False),
        (date, "text", "2030-12-31", date(2030, 12, 31)),
        (list[int], "json", "[1, 2]", [1, 2]),
        (incidents.Address | None, "json", '{"city": "Oslo"}', incidents.Address(city="Oslo")),
        (Any, "json", "", None),
    ],
)
def test_a_parked_item_takes_a_result_of_its_own_type(sandbox, kind, field, typed, value):
    def call(guest: str):
        raise TimeoutError

    saga, call.__annotations__["return"] = new("typed"), kind
    saga.step(each={"guest": "guests"})(call)
    run = settled(sandbox, saga, guests=["ann"])
    form = actions.forms_for(view(run), {}).offered[0]
    [(only, _)] = form.inputs
    assert only.kind == field
    actions.perform(AdminService(), run, form.hidden | {only.name: typed, "reason": "seen"})
    assert run.wait().result("call") == [value]


def test_a_failed_hook_of_a_finished_run_is_only_sent_again(sandbox):
    saga = new("hooked")
    add(saga, "call")

    @saga.on("completed")
    def tell() -> None:
        raise Rejected

    assert effects(settled(sandbox, saga)) == {"retry": "on.completed.tell:1 will be sent again."}
