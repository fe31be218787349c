"""Withdraws a request that was accepted, once its time is up or the run no longer wants it."""

from sagas.core.draft import Draft
from sagas.core.evidence import dispute
from sagas.core.moves import UNWANTED, is_wanted
from sagas.core.plan import action_of, is_void
from sagas.core.run import RunState
from sagas.core.state import Attempt, Cause, Code, Operation, Phase, Refusal, Standing

MIN_RECHECK = 5  # seconds


def begin(draft: Draft, action: Operation) -> None:
    name = draft.plan.void(action.name)
    # Rule: a void is sent for a request that is no longer awaited.
    if name and (request := _to_withdraw(draft, action)):
        action.void = f"{name}:{request.number}" if action.void else name
        void = draft.open(action.void)
        void.withdraws, action.lookup = request.number, None


def goes_on_while_parked(run: RunState, void: Operation) -> bool:
    """The customer could pay a second time while the run waits for an operator."""
    if not is_void(void.name) or void.hold:
        return False
    return bool(run.operations[action_of(void.name)].surplus)


def leave_to_newer_code(draft: Draft, is_tick: bool) -> None:
    """Has a worker look at a request for which this process has no void. That worker may have one.

    It may be an old one too, so the run is looked at again, less often as the request ages.
    """
    run = draft.run
    for action in run.live():
        lacks_void = draft.plan.action(action.name) and not draft.plan.void(action.name)
        request = _to_withdraw(draft, action) if lacks_void else None
        if request and request.standing is Standing.RUNNING:
            wait = max(MIN_RECHECK, (draft.now - request.claimed_at) / 4) if is_tick else 0
            run.due_at = min(run.due_at, draft.now + wait)


def conclude(draft: Draft, void: Operation) -> None:
    """What the end of a void means for its action."""
    if not is_void(void.name) or void.phase is Phase.OPEN or not void.withdraws:
        return
    action = draft.edit(action_of(void.name))
    if void.phase is Phase.FAILED:
        action.waiting_since, before = draft.now, draft.original(void.name)
        is_news = before is not None and before.phase is Phase.OPEN
        if is_news and action.surplus and not draft.plan.never_parks(action.name):
            dispute(action, "it is done, and its other request could not be voided")
        return
    request, void.withdraws = draft.run.request_of(void), 0
    if request is None:  # of a round long past
        return
    if action.phase is not Phase.DONE or request.key == action.key:
        action.voided_key, action.tolerated = request.key, False
    for each in action.in_doubt:
        # Under a key that the provider remembered, all requests were the one that is withdrawn.
        landed_by = (each.stopped_at or max(each.deadline, draft.now)) + each.settle
        is_same = each.key == request.key and landed_by < action.key_expiry(each.key)
        if each is request or is_same:
            each.standing, each.answered = Standing.JUDGED, each.answered or each.accepted
            each.stopped_at = each.stopped_at or (draft.now if each.accepted else None)
    if action.hold and action.hold.cause is Cause.UNKNOWN:
        action.hold = None
    if action.phase is Phase.OPEN and action.rejection is None and action.key == request.key:
        is_late = _is_awaited(draft, action)
        action.rejection = "no reply came in time, so it was voided" if is_late else UNWANTED
        action.refusal = Refusal(Code.TIMEOUT if is_late else "")


def _is_awaited(draft: Draft, action: Operation) -> bool:
    run = draft.run
    return is_wanted(run, action.name) and (not run.progress.cancelling or run.past_pivot)


def _to_withdraw(draft: Draft, action: Operation) -> Attempt | None:
    run, is_done = draft.run, action.phase is Phase.DONE
    accepted = [each for each in (action.surplus if is_done else action.in_doubt) if each.accepted]
    if not accepted or run.is_being_voided(action):
        return None
    latest = accepted[-1]
    if action.void and run.operations[action.void].withdraws >= latest.number:
        return None  # that was refused, so the outcome is left to the usual rules
    if not all(each.accepted for each in action.having(Standing.RUNNING)):
        return None
    is_over = is_done or latest.standing is Standing.UNKNOWN or not _is_awaited(draft, action)
    return latest if is_over else None
