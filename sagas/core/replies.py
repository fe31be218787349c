"""What a reply proves. It names a key and no attempt, and may come early, late or twice."""

from sagas.core.draft import Draft
from sagas.core.errors import Refused
from sagas.core.events import REFUSALS, Answer, Outcome, Reply
from sagas.core.evidence import back_off, dispute, finish, found_done, reconsider, refuse
from sagas.core.state import Attempt, Cause, Operation, Phase, Standing

MAX_HEARD = 1000


def reply(draft: Draft, event: Reply) -> None:
    operation, answer = draft.edit(event.operation), event.answer
    sent = [attempt for attempt in operation.attempts if attempt.key == event.key]
    if not sent and operation.round > 1 and event.key < operation.key:
        _heard_of_an_old_round(draft, operation, event)
        return
    if not sent or sent[-1].atomic:
        raise Refused(f"{operation.name} has sent no request under this key, so it takes no reply")
    kind = f"{event.key}/{answer.outcome}/"
    if kind + event.id in operation.heard:
        if not (event.anonymous and _may_be_news(draft, operation, answer, event.key)):
            return
    if len(operation.heard) >= MAX_HEARD:
        raise Refused(f"{operation.name} has had {MAX_HEARD:,} replies, which is the limit")
    again = any(each.startswith(kind) for each in operation.heard)
    operation.heard += (kind + event.id,)
    draft.note(f"replied_{answer.outcome}", operation.name, sent[-1].number, answer.reason)
    if operation.phase is not Phase.OPEN and draft.plan.never_parks(operation.name):
        return
    if answer.outcome is Outcome.DONE:
        _confirmed(draft, operation, sent, answer, again)
    elif answer.outcome is not Outcome.UNKNOWN:
        if operation.phase is Phase.OPEN or any(each in sent for each in operation.surplus):
            _denied(draft, operation, sent, answer)


def give_up_claim(draft: Draft, name: str, token: str) -> None:
    """A service's request for this claim may still be on its way, and must not be granted."""
    operation = draft.edit(name)
    if token not in operation.heard:
        replies = [each for each in operation.heard if "/" in each]
        tokens = [each for each in operation.heard if "/" not in each]
        operation.heard = (*replies, *tokens[-99:], token)


def _heard_of_an_old_round(draft: Draft, operation: Operation, event: Reply) -> None:
    """Its attempts are no longer kept. Only a success is news, and it contradicts the round."""
    id = f"{event.key}/{Outcome.DONE}/"
    if event.answer.outcome is Outcome.DONE and id not in operation.heard:
        operation.heard += (id,)
        draft.note("replied_done", operation.name, detail="for an earlier round")
        if not draft.plan.never_parks(operation.name):
            dispute(operation, "a reply says that an earlier round succeeded")
        if operation.result is None:
            finish(draft, operation, event.answer, event.key)


def _may_be_news(draft: Draft, operation: Operation, answer: Answer, key: int) -> bool:
    disputed = operation.hold and operation.hold.cause is Cause.DISPUTED
    success = answer.outcome is Outcome.DONE
    # After a handler's own "no effect", a reply that looks like a repeat is taken for one.
    on_hearsay = any(
        each.standing is Standing.JUDGED or each.answered for each in _written_off(operation)
    )
    return success and not disputed and on_hearsay and _may_have_two_effects(draft, operation, key)


def _may_have_two_effects(draft: Draft, operation: Operation, key: int) -> bool:
    return bool(_written_off(operation)) and operation.key_expiry(key) <= draft.now


def _written_off(operation: Operation) -> list[Attempt]:
    """The attempts that a second success would show to have had an effect after all."""
    resent = [
        each
        for each in operation.attempts[:-1]
        # A barrier lets one attempt through, unless its answer was left to a reply.
        if each.standing is Standing.NO_EFFECT and (each.accepted or not each.guarded)
    ]
    return operation.having(Standing.JUDGED) + resent


def _confirmed(
    draft: Draft, operation: Operation, sent: list[Attempt], answer: Answer, again: bool
) -> None:
    key = sent[-1].key
    if operation.phase is Phase.DONE and operation.key != key:
        dispute(operation, "a reply reports a success under another key")
    elif again and _may_have_two_effects(draft, operation, key):
        dispute(operation, "a second reply reports a success, and several attempts were sent")
    if operation.result is None:
        found_done(draft, operation, answer, key)
    # The last attempt may still make an effect of its own, unless this reply must be about it.
    last, earlier = sent[-1], {each.standing for each in sent[:-1]}
    ruled_out = {Standing.NO_EFFECT, Standing.JUDGED} if last.reported else {Standing.NO_EFFECT}
    if last.standing in (Standing.RUNNING, Standing.UNKNOWN) and earlier <= ruled_out:
        _answer_for(draft, last, Standing.DONE)


def _denied(draft: Draft, operation: Operation, sent: list[Attempt], answer: Answer) -> None:
    final = answer.outcome in REFUSALS
    senders = [
        each
        for each in sent
        if not each.answered and not (final and each.standing is Standing.NO_EFFECT)
    ]
    if final and sent[-1].key == operation.key:
        refuse(operation, answer)
    # Rule: a reply speaks for one attempt only if it cannot be another's.
    if len(senders) == 1 and senders[0].standing in (Standing.RUNNING, Standing.UNKNOWN):
        reconsider(draft, operation)
        _answer_for(draft, senders[0], Standing.NO_EFFECT)
        back_off(draft, operation, answer.reason, answer.after)


def _answer_for(draft: Draft, attempt: Attempt, standing: Standing) -> None:
    attempt.standing, attempt.answered = standing, True
    if attempt.accepted:
        attempt.stopped_at = attempt.stopped_at or draft.now
