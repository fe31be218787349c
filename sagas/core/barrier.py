"""The rules of a participant's barrier, which stores the last answer under each key."""

from dataclasses import dataclass

from msgspec.structs import replace

from sagas.core.events import EFFECTS, REFUSALS, Answer, Outcome


@dataclass(frozen=True)
class Kept:
    answer: Answer
    attempt: int | None  # None where a compensation has blocked the action


BLOCKED = Kept(Answer(Outcome.REJECTED, "its compensation came first"), None)
NOTHING_TO_UNDO = Answer(Outcome.DONE, "its action had not run, and now never will", "null")


def had_effect(kept: Kept | None) -> bool:
    return kept is not None and kept.answer.outcome in EFFECTS


def stands(kept: Kept, attempt: int, retried_after: int) -> bool:
    """Whether this attempt gets the stored answer. An operator's retry clears a rejection."""
    if kept.attempt is None or had_effect(kept) or attempt <= kept.attempt:
        return True
    return kept.answer.outcome in REFUSALS and kept.attempt > retried_after


def to_keep(answer: Answer, attempt: int) -> Kept:
    """An error has rolled the handler's writes back, so its outcome is not in doubt."""
    if answer.outcome in (Outcome.UNKNOWN, Outcome.NOT_DONE):
        answer = replace(answer, outcome=Outcome.TRY_AGAIN)
    return Kept(answer, attempt)
