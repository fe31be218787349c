"""A step whose handler returns `Again`. All its rounds are one operation, each under a new key."""

from sagas.core.draft import Draft
from sagas.core.events import Outcome
from sagas.core.evidence import fail, park
from sagas.core.state import Cause, Code, Operation


def end(draft: Draft, operation: Operation) -> None:
    rounds, asked = draft.plan.policy(operation.name).rounds, operation.refusal
    assert asked
    if not rounds:
        park(draft, operation, Cause.UNBOUND, "it returned Again, and has no rounds=")
    elif operation.round >= rounds:
        fail(draft, operation, f"out of rounds, after {operation.round:,}", Code.OUT_OF_ROUNDS)
    else:
        _forget_earlier_rounds(operation)
        operation.round, operation.key = operation.round + 1, operation.next_key
        operation.carry, operation.attempt_at = asked.data, draft.now + (asked.again or 0)
        operation.reason, operation.rejection, operation.refusal = "", None, None
        operation.data = operation.lookup = None
        operation.renew_budget()
        detail = f"round {operation.round:,} of {rounds:,} in {asked.again:.0f} s"
        draft.note("asleep", operation.name, detail=detail)


def _forget_earlier_rounds(operation: Operation) -> None:
    """So that a late round costs no more than an early one. A silent attempt may yet report."""
    kept = [each for each in operation.attempts if each.key == operation.key or not each.reported]
    operation.omitted += len(operation.attempts) - len(kept)
    operation.attempts = kept
    for attempt in kept:
        attempt.unfinished = False
    keys = tuple(f"{each.key}/" for each in kept)
    operation.heard = tuple(
        each
        for each in operation.heard
        if "/" not in each or each.startswith(keys) or f"/{Outcome.DONE}/" in each
    )
