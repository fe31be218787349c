"""A step whose handler returns `Again`. All its rounds are one operation, each under a new key."""

from sagas.core.draft import Draft
from sagas.core.events import Outcome
from sagas.core.evidence import fail, park
from sagas.core.state import Cause, Code, Operation, Refusal


def end(draft: Draft, operation: Operation) -> None:
    rounds, asked = draft.plan.policy(operation.name).rounds, operation.refusal
    assert asked
    if not rounds:
        park(draft, operation, Cause.UNBOUND, "it returned Again, and has no rounds=")
    elif operation.round >= rounds:
        fail(draft, operation, _out_of_rounds(operation), Code.OUT_OF_ROUNDS)
    else:
        _forget_earlier_rounds(operation)
        operation.round, operation.key = operation.round + 1, operation.next_key
        operation.carry, operation.attempt_at = asked.data, draft.now + (asked.again or 0)
        operation.reason, operation.rejection, operation.refusal = "", None, None
        operation.data = operation.lookup = None
        operation.extra_round = False
        operation.renew_budget()
        detail = f"round {operation.round:,} of {rounds:,} in {asked.again:.0f} s"
        draft.note("asleep", operation.name, detail=detail)


def refuse_if_over_limit(draft: Draft, operation: Operation) -> bool:
    """A deploy may have lowered `rounds` since this round was granted. True if it is refused.

    Asked only at a claim, so that a web process with older code gives up no round.
    """
    is_over = operation.round > max(1, draft.plan.policy(operation.name).rounds)
    if not is_over or operation.extra_round or operation.in_doubt or operation.is_unfinished:
        return False
    if operation.attempts[-1].key != operation.key:  # it never began
        operation.round -= 1
    operation.rejection, operation.refusal = _out_of_rounds(operation), Refusal(Code.OUT_OF_ROUNDS)
    return True


def _out_of_rounds(operation: Operation) -> str:
    return f"out of rounds, after {operation.round:,}"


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
