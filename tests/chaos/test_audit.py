"""The auditor can fail."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tests.chaos import audit
from tests.chaos.orders import Order
from tests.chaos.provider import Entry
from tests.chaos.report import Report

SHIPPED = "reserve,charge,ship"


def judged(state, effects="", events=(), causes=(), outages=(), shape="straight", **order):
    history = [
        SimpleNamespace(at=datetime.fromtimestamp(at, UTC), event=event, operation="reserve")
        for at, event in events
    ]
    parked = [SimpleNamespace(cause=each) for each in causes]
    status = SimpleNamespace(state=state, steps={}, history=history, parked=parked)
    ledger = [Entry(each, at / 10) for at, each in enumerate(effects.split(",")) if each]
    report = Report()
    report.judge(Order("o", shape, **order), [status] if state else [], ledger, outages)
    return report


@pytest.mark.parametrize(
    ("state", "effects", "order", "error"),
    [
        ("completed", SHIPPED, {}, None),
        ("failed", "reserve,undo reserve", {"declined": "charge"}, None),
        ("completed", "reserve,charge,charge,ship", {}, "charge happened twice"),
        ("completed", "reserve,ship", {}, "it completed without charge"),
        ("completed", "reserve,ship,charge", {}, "ship and charge are out of order"),
        ("completed", f"{SHIPPED},pay", {}, "pay does not belong"),
        ("completed", SHIPPED, {"is_cancelled": True}, "it completed, though"),
        ("failed", "reserve", {"declined": "charge"}, "it failed with reserve standing"),
        ("failed", "undo reserve", {"declined": "charge"}, "reserve was undone without"),
        ("failed", "", {}, "it failed for no reason"),
        ("completed", "reserve,remind", {"shape": "timers"}, "its delay was cut short"),
        ("completed", "reserve,ship", {"shape": "signals"}, "it did not wait"),
    ],
)
def test_a_wrong_ledger_fails(state, effects, order, error):
    report = judged(state, effects, **order)
    assert report.has_failed == bool(error)
    assert [each[: len(error)] for each in report.wrong["o"]] == ([error] if error else [])


def test_a_broken_lock_or_limit_is_found():
    orders = [Order(ref, "locks") for ref in "ab"]
    ledgers = {ref: [Entry("debit", n), Entry("credit", n + 2)] for n, ref in enumerate("ab")}
    bookings, quotes = [(ref, 0, 1) for ref in "cde"], [(ref, 0) for ref in "fghi"]
    assert [ref for ref, _ in audit.shared_errors(orders, ledgers, bookings, quotes)] == [*"bei"]


@pytest.mark.parametrize("state", [None, "pending"])
def test_a_lost_run_fails(state):
    assert judged(state).has_failed


def test_only_a_late_report_is_a_need_to_park():
    late = [(0, "late_unknown")]
    assert not judged(audit.PARKED, events=late, causes=["disputed"]).needless
    assert judged(audit.PARKED, causes=["disputed"]).needless
    assert judged(audit.PARKED, events=late, causes=["unknown"]).needless


def test_a_stall_leaves_out_attempts_and_outages():
    events = [(0, "started"), (5, "claimed"), (25, "done"), (26, "completed")]
    assert max(judged("completed", SHIPPED, events, outages=[(1, 3)]).stalls)[0] == 3
    assert not judged("completed", SHIPPED, [*events, (27, "late_done")]).stalls
