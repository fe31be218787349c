"""Today's code takes over what each earlier release stored. `record.py` makes the fixtures.

Once a fixture is loaded, only the documented interface is used, so that these tests hold as they
are through any change of the tables or the runtime.
"""

import json
import re
import time
from base64 import b64encode
from collections import defaultdict
from contextlib import closing, suppress
from datetime import datetime
from decimal import Decimal

import pytest

import sagas
from sagas.console.admin_service import AdminService
from sagas.store.queries import Filter
from tests.support import servers
from tests.support.waiting import until
from tests.upgrade.cases import CASES, PRUNED, UNANNOUNCED
from tests.upgrade.installation import DOWNTIME, FIXTURES, Installation, report
from tests.upgrade.shop import Placed
from tests.upgrade.values import LARGE, PROFILE, Details, described

pytestmark = pytest.mark.parametrize(
    "version", sorted(each.name for each in FIXTURES.glob("*.*.*"))
)

SECONDS = re.compile(r"(?<![\w.-])\d{10}(?![\w-])")


class Fixture:
    """Its files, with every time moved so that it was recorded `DOWNTIME` ago."""

    def __init__(self, folder):
        self.folder = folder
        self.recorded = int((folder / "moment.txt").read_text())
        self.moment = int(time.time()) - DOWNTIME
        self.ledger = self.lines("ledger.jsonl")
        self.runs = self.lines(
            "runs.jsonl", parse_float=lambda at: pytest.approx(float(at), abs=0.01)
        )
        self.cases = [CASES[each["key"]] for each in self.runs if each["saga"] != "invoicing"]

    def text(self, name):
        def moved(match):
            offset = int(match[0]) - self.recorded
            return str(self.moment + offset) if abs(offset) < 30 * 86400 else match[0]

        return SECONDS.sub(moved, (self.folder / name).read_text(encoding="utf-8"))

    def lines(self, name, **options):
        return [json.loads(line, **options) for line in self.text(name).splitlines()]


@pytest.fixture
def old(version, database):
    return Fixture(FIXTURES / version / database)


@pytest.fixture
def shop(old, database, server, tmp_path):
    postgres = server(servers.Postgres) if database == "postgresql" else None
    with closing(Installation(tmp_path, postgres, server(servers.Redis))) as shop:
        for name in shop.urls:
            shop.execute(name, old.text(f"{name}.sql"))
        shop.provider.create(old.ledger)
        shop.cli("migrate")
        yield shop
        for process in shop.processes:
            print(f"--- {process.log.name}\n{process.output[-6000:]}")


def test_an_old_parent_is_listed_under_a_cause_without_its_childs_id(shop):
    [parent] = AdminService().runs(Filter(key="child-parked", saga="journey"), 1).runs
    assert parent.error.startswith("its child run is parked at post")


def test_old_runs_read_as_they_did_and_keep_their_keys(shop, old):
    def run_of(ref):
        return shop.sagas[CASES[ref].saga].get(ref)

    for case in old.cases:
        run, again = run_of(case.ref), case.start(shop.sagas)
        assert (again.id, again.created) == (run.id, False), case.ref
        assert (case.ref, run.status().state) == (case.ref, case.state)
        if case.ref == "erased":  # nothing is left to compare with
            assert case.start(shop.sagas, price=1).id == run.id
            continue
        with pytest.raises(sagas.Conflict):
            case.start(shop.sagas, price=1)
    for ref in ("values-completed", "pruned-values"):
        for change in (
            {"details": PROFILE["details"] | {"tier": "plain"}},
            {"at": "2024-10-27T02:30:00.000001Z"},
            {"sizes": [2, 38]},
            {"currency": "USD"},
        ):
            with pytest.raises(sagas.Conflict):
                CASES[ref].start(shop.sagas, **change)
    with pytest.raises(sagas.Conflict):
        CASES["values-completed"].start(shop.sagas, password="another")

    for told in old.runs:
        assert shop.sagas[told["saga"]].get(told["key"]).id == told["id"]
        assert report(sagas.get(told["id"]).status(), old.moment) == told

    # Not on the release's word alone.
    assert all(run_of(each.ref).status().pruned for each in PRUNED)
    failure = run_of("compensated").status().failure
    assert (failure.step, failure.reason) == ("ship", "ship refusé")
    status = run_of("values-in-flight").status()
    quote = status.result("quote")
    assert described(quote.details) == described(Details(**PROFILE["details"]))
    assert (quote.price, quote.tags) == (700, {"a", "b", "é"})
    assert (quote.amount, quote.at) == (
        Decimal(PROFILE["amount"]),
        datetime.fromisoformat(PROFILE["at"]),
    )
    assert status.result("contract") == LARGE
    shop.cli("check")


@pytest.mark.parametrize("broker", ["kept", "emptied"])
def test_old_runs_finish_with_each_effect_once(shop, old, broker):
    runs = {each.ref: shop.sagas[each.saga].get(each.ref) for each in old.cases}
    if broker == "kept":
        for message in old.lines("broker.jsonl"):
            message["body"] = b64encode(message["body"].encode()).decode()
            shop.redis.client.lpush(message.pop("queue"), json.dumps(message))
    for case in old.cases:
        shop.provider.script(case.ref, case.later)
    # No worker has yet said who subscribes, so this run has only the stored subscriptions.
    new_flow = shop.sagas["fulfilment"].emit(Placed(ref="flow-new"))
    for case in old.cases:
        case.after(runs[case.ref], shop.sagas[case.saga])

    with shop.listening() as events_of:
        shop.start_workers("-c", "2")
        for case in old.cases:
            case.online(runs[case.ref], shop.sagas[case.saga])
        finish(shop, [each for each in old.cases if each.ref != "paused"])
        for event, owed in zip(events_of(*UNANNOUNCED), old.lines("events.jsonl"), strict=True):
            del owed["time"]  # as text, it was not moved
            assert {name: event[name] for name in owed} == owed

    assert effects_of(shop)["paused"] == ["debit"]
    shop.sagas["halted"].resume("credit")
    finish(shop, old.cases)
    until(lambda: effects_of(shop)["flow-new"] == ["pick", "pack"])
    assert new_flow.status().state == "pending"
    shop.kill_workers()

    effects, entries = effects_of(shop), shop.entries()
    for case in old.cases:
        assert (case.ref, runs[case.ref].status().state) == (case.ref, case.ends)
        assert in_groups(effects[case.ref], case) == groups(case), case.ref
        last = {each["call"]: each["data"] for each in entries if each["ref"] == case.ref}
        assert {call: last[call] for call in case.sent} == case.sent, case.ref
    check_requests(shop, old)
    for told in old.runs:
        check_past_is_kept(told, report(sagas.get(told["id"]).status(), old.moment))

    locked = [each["ref"] for each in entries if each["effect"] and each["ref"].startswith("lock-")]
    assert locked == 2 * ["lock-holder"] + 2 * ["lock-waiter"] + 2 * ["lock-last"]
    seen = {each["data"] for each in entries if each["ref"] == "values-in-flight"}
    assert len(seen) == 1, "a handler was given other values than before the upgrade"


def finish(shop, cases):
    """A run can be at rest before its `on` handlers are done, so this waits for effects too."""

    left = {case.ref: case for case in cases}
    seen = {}

    def all_over():
        effects = effects_of(shop)
        for ref, case in list(left.items()):
            state = shop.sagas[case.saga].get(ref).status().state
            seen[ref] = (state, effects[ref])
            if state == case.ends and len(effects[ref]) >= sum(map(len, groups(case))):
                del left[ref]
        return not left

    with suppress(AssertionError):  # the next line says more
        until(all_over)
    assert {ref: seen[ref] for ref in left} == {}


def effects_of(shop):
    effects = defaultdict(list)
    for each in shop.entries():
        if each["effect"]:
            effects[each["ref"]].append(each["call"])
    return effects


def groups(case):
    return [sorted(each.split("+")) for each in case.effects.split()]


def in_groups(calls, case):
    found = []
    for group in groups(case):
        found.append(sorted(calls[: len(group)]))
        calls = calls[len(group) :]
    return found + [[each] for each in calls]


def check_requests(shop, old):
    """Each goes under the key that its call last had, and each undoing names its action."""
    entries = shop.entries()
    keys = {(each["ref"], each["call"]): each["key"] for each in old.ledger}
    for each in entries[len(old.ledger) :]:
        ref, call = each["ref"], each["call"]
        assert keys.setdefault((ref, call), each["key"]) == each["key"], each
    for each in entries:
        if each["call"].startswith("undo_"):
            ref, action = each["ref"], each["call"].removeprefix("undo_")
            assert (each["action_key"], each["data"]) == (keys[ref, action], f"{action} of {ref}")

    # What was settled is not even asked for again, which an idempotent provider would hide.
    settled = {
        each.get("key")
        for run in old.runs
        for each in operations(run)
        if each["state"] in ("done", "compensated")
    }
    requests = shop.provider.entries()[len(old.ledger) :]
    assert [each for each in requests if each["key"] in settled] == []


def operations(run):
    def within(each):
        yield each
        for inner in filter(None, [each.get("compensation"), *each.get("items", [])]):
            yield from within(inner)

    for each in (run.get("steps", {}) | run.get("hooks", {})).values():
        yield from within(each)


def check_past_is_kept(told, now):
    history = told.get("history", [])
    assert now.get("history", [])[: len(history)] == history
    assert {name: now["results"][name] for name in told.get("results", {})} == told.get(
        "results", {}
    )
    keys = [{each["key"] for each in operations(run) if "key" in each} for run in (told, now)]
    assert keys[0] <= keys[1], told["key"]
