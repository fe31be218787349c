"""Judges each order by the provider's ledger. docs/reliability.md defines what is counted."""

from collections import Counter, defaultdict
from itertools import pairwise

from tests.chaos.shop import DELAY, MAX_IN_FLIGHT, PER_SECOND

ENDED, PARKED = ("completed", "failed"), "manual_intervention"
# These wait on purpose: for a lock, a limit, a time, a person or another run.
WAITING = ("locks", "limits", "timers", "signals", "webhooks", "voids", "rounds", "children")
SETBACKS = ("unknown", "try_again", "late_", "revoked", "parked")
# A second, less what a worker's estimate of the database's clock may be off by.
RATE_WINDOW = 0.7


def ledger_errors(order, state, ledger, is_redeployed=False):
    stages, entries = order.stages(is_redeployed), sorted(ledger, key=lambda each: each.at)
    effects, at = [each.effect for each in entries], {each.effect: each.at for each in entries}
    done = [each for each in effects if not each.startswith("undo ")]
    undone = [each.removeprefix("undo ") for each in effects if each.startswith("undo ")]
    standing = set(done) - set(undone)
    yield from (f"{each} happened twice" for each, n in Counter(effects).items() if n > 1)
    if strangers := {*done, *undone} - stages.keys():
        yield f"{min(strangers)} does not belong to it"
        return
    for each in undone:
        if each not in at or at[each] > at[f"undo {each}"]:
            yield f"{each} was undone without having happened"
    for sequence, direction in ((done, 1), (undone, -1)):
        for first, second in pairwise(sequence):
            if direction * (stages[second] - stages[first]) < 0:
                yield f"{first} and {second} are out of order"
    if "remind" in at and at["remind"] - at.get("reserve", 0) < DELAY:
        yield "its delay was cut short"
    if order.shape == "signals" and "ship" in at:
        if order.approved_at is None or at["ship"] < order.approved_at:
            yield "it did not wait for its signal"
    if state == "completed":
        yield from (f"it completed without {each}" for each in stages.keys() - standing)
        if order.must_fail:
            yield "it completed, though it was declined or cancelled"
    if state == "failed":
        yield from (f"it failed with {each} standing" for each in standing)
        if not order.must_fail and order.cancel_after is None:
            yield "it failed for no reason"


def shared_errors(orders, ledgers, bookings, quotes):
    """The orders that broke a lock or a limit, each with how."""
    accounts = defaultdict(list)
    for order in orders:
        if order.shape == "locks" and (times := [each.at for each in ledgers[order.ref]]):
            accounts[order.account].append((order.ref, min(times), max(times)))
    claims = [(ref, at, at + RATE_WINDOW) for ref, at in quotes]
    rules = [(spans, 1, "its lock") for spans in accounts.values()]
    rules += [(bookings, MAX_IN_FLIGHT, "max_in_flight"), (claims, PER_SECOND, "rate_limit")]
    for spans, most, name in rules:
        ends = []
        for ref, begin, end in sorted(spans, key=lambda span: span[1]):
            ends = [each for each in (*ends, end) if each > begin]
            if len(ends) > most:
                yield ref, f"it broke {name}"


def needed_to_park(statuses):
    """Takes a run and its children. Every operation here can find out its own outcome.

    So only a late report that contradicts the run calls for a person.
    """
    causes = {each.cause for status in statuses for each in status.parked} - {"child"}
    events = [entry.event for status in statuses for entry in status.history]
    is_contradicted = bool(causes) and causes <= {"disputed", "superseded", "pivot"}
    return is_contradicted and any(each.startswith("late_") for each in events)


def is_healthy(order, history):
    return order.shape not in WAITING and not any(e.event.startswith(SETBACKS) for e in history)


def pauses(history, outages):
    """Between each two entries: the seconds outside outages, when, and whether an attempt ran."""
    running = set()
    for entry, following in pairwise(history):
        if entry.event == "claimed":
            running.add(entry.operation)
        else:
            running.discard(entry.operation)
        begin, end = entry.at.timestamp(), following.at.timestamp()
        excused = sum(max(0, min(end, until) - max(begin, since)) for since, until in outages)
        yield end - begin - excused, begin, bool(running)
