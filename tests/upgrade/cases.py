"""The runs in a fixture: how each is brought about, and how it must end after the upgrade."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest

import sagas
from sagas import Done, NotDone, TryAgain
from tests.support.waiting import until
from tests.upgrade.shop import Placed, Released
from tests.upgrade.values import PROFILE

BY = {"reason": "checked", "by": "zoë"}
APPROVAL = {"by": "finance", "limit": "10.50", "code": "s3cret"}
PARKED = "manual_intervention"


def nothing(run, saga):
    pass


@dataclass
class Case:
    ref: str
    saga: str
    state: str  # in the fixture
    ends: str
    # All of its effects, in order. Those that are joined by "+" may come in any order.
    effects: str
    steps: dict = field(default_factory=dict)  # their states in the fixture
    input: dict = field(default_factory=dict)
    script: dict = field(default_factory=dict)  # for the provider, before the upgrade
    later: dict = field(default_factory=dict)  # and after it
    sent: dict = field(default_factory=dict)  # what these calls must be given
    before: Callable = nothing
    offline: Callable | None = None  # once the old workers are dead
    after: Callable = nothing  # after the migration, before the new workers start
    online: Callable = nothing  # once they have
    starts_offline: bool = False

    def start(self, defined, **changes):
        fields = {"ref": self.ref, **self.input, **changes}
        saga = defined[self.saga]
        return saga.emit(Placed(**fields)) if self.saga == "fulfilment" else saga.start(fields)


def at(run, step, state, attempts=1):
    def there():
        found = run.status().steps.get(step)
        return found and (found.state, found.attempts) == (state, attempts) and found

    return until(there)


def reaches(run, state):
    until(lambda: run.status().state == state)


def resolve(run, step, outcome):
    """Waits for the operation to be quiet, which only a refusal shows."""

    def taken():
        try:
            return run.resolve(step, outcome, **BY)
        except sagas.Refused:
            return None

    reaches(run, PARKED)
    until(taken)


def resolves(step, outcome):
    return lambda run, _: resolve(run, step, outcome)


def retries(run, _):
    run.retry(**BY)


def cancels(run, _):
    run.cancel(**BY)


def cancels_at(step, state):
    return lambda run, saga: (at(run, step, state), cancels(run, saga))


def cannot_be_cancelled(run, _):
    with pytest.raises(sagas.Refused):
        run.cancel(**BY)


def reply(run, outcome, id):
    return sagas.reply(run.status().steps["ship"].idempotency_key, outcome, id=id)


def replies(outcome, id=""):
    def act(run, _):
        at(run, "ship", "accepted")
        assert reply(run, outcome, id)

    return act


def repeats_reply(outcome, id=""):
    def act(run, _):
        assert reply(run, outcome, id) is False

    return act


def repeats_refusal_then_replies(run, _):
    assert not reply(run, TryAgain(after=0.1), "evt-1")
    assert reply(run, Done("signed"), "evt-2")


def approves(run, _):
    run.send("approval", APPROVAL, by="zoë")


def repeats_approval(run, saga):
    approves(run, saga)
    with pytest.raises(sagas.Refused):
        run.send("approval", APPROVAL | {"code": "other"})


def resolves_child(run, _):
    child = sagas.get(run.status().steps["invoicing"].child)
    resolve(child, "post", Done("by hand"))


def releases(run, flow):
    flow.emit(Released(gate=7), key=run.status().key, id="release-1")


def releases_when_packed(run, flow):
    at(run, "pack", "done")
    releases(run, flow)


def erases(run, _):
    reaches(run, "completed")
    run.erase(**BY)


BOUGHT = "reserve charge label ship hand_over survey close"
UNSURVEYED = "reserve charge label ship hand_over close"
REFUNDED = "reserve charge label undo_charge undo_reserve"
RETURNED = "reserve charge label ship undo_ship undo_charge undo_reserve"
GUESTS = {"guests": ["a", "b", "c", "d", "e"]}
ROOMS = "room_a+room_b+room_c+room_d+room_e"
VACATED = "undo_room_a+undo_room_b+undo_room_c+undo_room_d+undo_room_e"
UNBOOKED = "flight draft post undo_draft undo_flight"
PAID = {"pay": "finance Decimal('10.50') s3cret"}
LOOKED = "look look_again"

# Their lifecycle events are still in the outbox.
UNANNOUNCED = ("unannounced", "unannounced-failure")

# Pruning takes every finished run, so these come first.
PRUNED = [
    Case("pruned", "purchase", "completed", "completed", BOUGHT, input={"guests": ["é"]}),
    Case("pruned-failed", "purchase", "failed", "failed", REFUNDED, script={"ship": "reject"}),
    Case("pruned-parent", "journey", "completed", "completed", "flight draft post confirm"),
    Case("pruned-values", "enrolment", "completed", "completed", LOOKED, input=PROFILE),
]

# fmt: off
KEPT = [
    Case("completed", "purchase", "completed", "completed", BOUGHT),
    Case("erased", "purchase", "completed", "completed", BOUGHT, before=erases),
    Case("compensated", "purchase", "failed", "failed", REFUNDED,
         {"charge": "compensated", "ship": "failed"}, script={"ship": "reject"}),
    Case("cancelled", "purchase", "failed", "failed", "reserve undo_reserve",
         script={"charge": "busy"}, before=cancels_at("charge", "waiting")),
    Case("cancelled-in-flight", "purchase", "compensating", "failed", RETURNED,
         {"ship": "running"}, script={"ship": "hang_after"}, before=cancels_at("ship", "running")),
    Case("unclaimed", "purchase", "started", "completed", BOUGHT, starts_offline=True,
         input={"card": "tok_é"}, sent={"charge": "tok_é"}),

    Case("parked-unknown", "purchase", PARKED, "completed", BOUGHT, {"label": "unknown"},
         script={"label": "drop"}, after=resolves("label", NotDone())),
    Case("parked-again", "purchase", PARKED, "completed", BOUGHT, {"label": "unknown"},
         script={"label": "drop lose_reply"},
         before=resolves("label", NotDone()), after=resolves("label", Done("by hand"))),
    Case("parked-compensation", "purchase", PARKED, "failed", REFUNDED,
         script={"ship": "reject", "undo_charge": "reject"}, after=retries),
    Case("parked-past-pivot", "purchase", PARKED, "completed", BOUGHT, {"close": "failed"},
         script={"close": "reject"},
         after=lambda *given: (cannot_be_cancelled(*given), retries(*given))),
    Case("new-key", "purchase", "pending", "completed", BOUGHT, {"label": "waiting"},
         script={"label": "drop busy"}, before=resolves("label", NotDone(new_key=True))),

    Case("killed-idempotent", "purchase", "pending", "completed", BOUGHT, {"reserve": "running"},
         script={"reserve": "hang_after"}),
    Case("killed-reconciled", "purchase", "pending", "completed", BOUGHT, {"charge": "running"},
         script={"charge": "hang_after"}),
    Case("killed-too-soon", "purchase", "pending", "completed", BOUGHT, {"charge": "running"},
         script={"charge": "hang_before"}, sent={"charge": "tok_4242"}),
    Case("killed-unprotected", "purchase", "pending", "completed", BOUGHT, {"label": "running"},
         script={"label": "hang_after"}, online=resolves("label", Done("by hand"))),
    Case("killed-pivot", "purchase", "pending", "completed", BOUGHT, {"hand_over": "running"},
         script={"hand_over": "hang_after"}, after=cannot_be_cancelled),
    Case("backing-off", "purchase", "pending", "completed", BOUGHT, {"charge": "waiting"},
         script={"charge": "busy"}),
    Case("fails-later", "purchase", "pending", "failed", RETURNED, {"hand_over": "waiting"},
         script={"hand_over": "busy"}, later={"hand_over": "reject"}),
    Case("compensating", "purchase", "compensating", "failed", REFUNDED,
         script={"ship": "reject", "undo_charge": "hang_after"}),
    Case("best-effort", "purchase", "pending", "completed", UNSURVEYED, {"survey": "failed"},
         script={"survey": "reject", "close": "busy"},
         sent={"close": "ship of best-effort, None"}),

    Case("accepted", "purchase", "pending", "completed", BOUGHT, {"ship": "accepted"},
         script={"ship": "accept"}, after=replies(Done("signed"), "evt-1"),
         sent={"close": "signed, survey of accepted"}),
    Case("heard", "purchase", "pending", "completed", BOUGHT, {"ship": "done"},
         script={"ship": "accept", "hand_over": "busy"},
         before=replies(Done("signed"), "evt-1"), after=repeats_reply(Done("signed"), "evt-1"),
         sent={"close": "signed, survey of heard"}),
    Case("heard-without-id", "purchase", "pending", "completed", BOUGHT, {"ship": "done"},
         script={"ship": "accept", "hand_over": "busy"},
         before=replies(Done("signed")), after=repeats_reply(Done("signed"))),
    Case("heard-try-again", "purchase", "pending", "completed", BOUGHT, {"ship": "accepted"},
         script={"ship": "accept accept"},
         before=replies(TryAgain(after=0.1), "evt-1"), after=repeats_refusal_then_replies),

    Case("hook-done", "watched", "completed", "completed", "book+note+thank"),
    Case("hook-killed", "watched", "failed", "failed", "book+apologise",
         script={"note": "reject", "apologise": "hang_before"}),
    Case("unannounced", "watched", "completed", "completed", "book+note+alert+thank",
         script={"note": "lose_reply", "alert": "ok"}, offline=resolves("note", Done("by hand")),
         sent={"thank": "by hand"}),
    Case("unannounced-failure", "watched", "failed", "failed", "apologise",
         starts_offline=True, offline=cancels),

    Case("shapes-completed", "journey", "completed", "completed",
         f"flight+{ROOMS} car draft post confirm", input=GUESTS | {"car_class": "small"}),
    Case("branches", "journey", "pending", "completed",
         f"flight+{ROOMS} car draft post confirm", {"flight": "running", "room": "done"},
         input=GUESTS | {"car_class": "small"}, script={"flight": "hang_after"}),
    Case("each-half-done", "journey", "pending", "completed",
         f"flight+{ROOMS} draft post confirm", {"flight": "done", "room": "running"},
         input=GUESTS, script={"room_b": "hang_after", "room_d": "busy"},
         sent={"confirm": ", ".join([*(f"room_{guest} of each-half-done" for guest in "abcde"),
                                     "None", "draft of each-half-done"])}),
    Case("each-half-undone", "journey", "compensating", "failed",
         f"flight+{ROOMS} {VACATED} undo_flight", {"car": "failed"},
         input=GUESTS | {"car_class": "small"},
         script={"car": "reject", "undo_room_d": "hang_after", "undo_room_b": "busy"}),
    Case("child-running", "journey", "pending", "completed", "flight draft post confirm",
         {"car": "skipped", "invoicing": "running"}, script={"draft": "hang_after"}),
    Case("child-parked", "journey", PARKED, "completed", "flight draft post confirm",
         script={"post": "lose_reply"}, after=resolves_child),
    Case("child-undone-later", "journey", "pending", "failed", UNBOOKED, {"invoicing": "done"},
         script={"confirm": "busy"}, later={"confirm": "reject"}),
    Case("child-compensating", "journey", "compensating", "failed", UNBOOKED,
         script={"confirm": "reject", "undo_draft": "hang_after"}),

    Case("signal-waiting", "expense", "pending", "completed", "hold pay",
         {"hold": "done", "approval": "waiting"}, after=approves, sent=PAID),
    Case("signal-early", "expense", "pending", "completed", "hold pay", {"hold": "waiting"},
         script={"hold": "busy"}, before=approves, after=repeats_approval, sent=PAID),
    Case("signal-overdue", "expense", "pending", "failed", "hold undo_hold",
         {"approval": "done", "receipt": "waiting"}, input={"hurried": True}, before=approves),
    Case("delay-over", "expense", "pending", "completed", "hold pay",
         {"receipt": "skipped", "pay": "waiting"}, input={"pause": 240}, before=approves,
         sent=PAID),
    Case("delay-not-over", "expense", "pending", "pending", "hold",
         {"receipt": "skipped", "pay": "waiting"}, input={"pause": 86400}, before=approves),

    Case("lock-holder", "locking", "pending", "completed", "debit credit", {"credit": "running"},
         input={"accounts": ["a", "é"]}, script={"credit": "hang_before"}),
    Case("lock-waiter", "locking", "started", "completed", "debit credit",
         input={"accounts": ["é", "c"]}),
    Case("lock-last", "locking", "started", "completed", "debit credit",
         input={"accounts": ["c"]}),
    Case("slot-holder", "narrow", "pending", "completed", "debit credit", {"credit": "running"},
         script={"credit": "hang_after"}),
    Case("slot-waiter", "narrow", "pending", "completed", "debit credit",
         {"debit": "done", "credit": "waiting"}),
    Case("paused", "halted", "pending", "completed", "debit credit",
         {"debit": "done", "credit": "waiting"}),

    Case("flow-completed", "fulfilment", "completed", "completed", "pick pack dispatch",
         before=releases_when_packed),
    Case("flow-waiting", "fulfilment", "pending", "completed", "pick pack dispatch",
         {"pack": "done"}, after=releases, sent={"dispatch": "gate 7"}),
    Case("flow-killed", "fulfilment", "pending", "completed", "pick pack dispatch",
         {"dispatch": "running"}, script={"dispatch": "hang_before"},
         before=releases_when_packed, after=releases, sent={"dispatch": "gate 7"}),
    Case("flow-fails-later", "fulfilment", "pending", "failed", "pick explain undo_pick",
         script={"pack": "busy"}, later={"pack": "reject"}),
    Case("flow-compensating", "fulfilment", "compensating", "failed", "pick explain undo_pick",
         script={"pack": "reject", "explain": "hang_before"}, sent={"explain": "pack refusé"}),

    Case("values-completed", "enrolment", "completed", "completed", LOOKED, input=PROFILE),
    Case("values-in-flight", "enrolment", "pending", "completed", LOOKED, {"look": "running"},
         input=PROFILE | {"notes": ["given"]}, script={"look": "hang_after"}),

    Case("remote-completed", "billed", "completed", "completed", "collect+deliver"),
    Case("remote-undone-later", "billed", "pending", "failed", "collect+undo_collect",
         {"collect": "done"}, script={"deliver": "busy"}, later={"deliver": "reject"}),
    Case("remote-report-lost", "billed", "pending", "completed", "collect+deliver",
         {"collect": "running"}, script={"collect": "unreported", "commit": "ok"}),
    Case("remote-rejection-lost", "billed", "pending", "failed", "",
         {"collect": "running"}, script={"collect": "reject_unreported", "commit": "ok"}),
    # On SQLite its open transaction blocks the service, so no remote case may follow.
    Case("remote-uncommitted", "billed", "pending", "completed", "collect+deliver",
         {"collect": "running"}, script={"collect": "hang_before"}),
    Case("remote-unclaimed", "billed", "started", "completed", "collect+deliver",
         starts_offline=True, input={"card": "tok_é"}, sent={"collect": "tok_é"}),

    # Last, because the recording must end within their minute.
    Case("rate-spent", "metered", "completed", "completed", "debit credit"),
    Case("rate-waiter", "metered", "pending", "completed", "debit credit",
         {"debit": "done", "credit": "waiting"}),
]
# fmt: on

CASES = {each.ref: each for each in PRUNED + KEPT}
