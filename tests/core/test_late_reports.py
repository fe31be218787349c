"""Reports from attempts that the run has stopped waiting for."""

import pytest

from sagas import Refused
from tests.core.driver import (
    DONE,
    ERROR,
    HOUR,
    NOT_DONE,
    PARKED,
    REJECTED,
    SETTLE,
    TIMEOUT,
    TRY_AGAIN,
    Driver,
)


def judged(**options):
    """A driver whose first attempt of b froze and was judged not done, and that attempt."""
    d = Driver(reconciled=True, **options)
    frozen = d.take("b")
    d.wait(TIMEOUT + SETTLE)
    d.judge()
    return d, frozen


@pytest.mark.parametrize(
    ("answer", "then"), [(DONE, "c"), (REJECTED, "a.compensate"), (TRY_AGAIN, "b")]
)
def test_an_attempts_own_late_answer_settles_a_parked_operation(answer, then):
    d = Driver()
    slow = d.take("b")
    d.wait(HOUR)
    assert d.state == PARKED
    d.report(slow, answer)
    assert d.wait_for(then) <= 1


def test_a_late_error_voids_a_lookup_in_progress_and_restarts_settle():
    d = Driver(reconciled=True)
    frozen = d.take("b")
    d.wait(TIMEOUT + SETTLE)
    lookup = d.take("b?")
    d.report(frozen, ERROR)
    errored = d.now
    d.report(lookup, NOT_DONE)
    d.judge()
    assert d.now - errored == SETTLE


def test_a_late_error_voids_a_rejection_in_progress():
    d = Driver(idempotent=True)
    frozen = d.take("b")
    d.wait(TIMEOUT + SETTLE)
    retry = d.take("b")
    d.report(frozen, ERROR)
    d.report(retry, REJECTED)
    assert d.wait_for("b") == SETTLE


def test_a_late_success_before_any_later_claim_settles_the_operation():
    d, frozen = judged()
    assert d.queued == ["b"]
    d.report(frozen, DONE)
    assert d.queued == ["c"]


def test_a_late_success_reopens_a_failed_run_and_is_compensated():
    d, frozen = judged(attempts=1, hooks=["failed"])
    d.do("a.compensate", DONE)
    d.do("on.failed.h:1", DONE)
    d.report(frozen, DONE)
    assert (d.state, d.queued) == ("compensating", ["b.compensate"])
    d.do("b.compensate", DONE)
    assert (d.state, d.queued) == ("failed", ["on.failed.h:2"])


@pytest.mark.parametrize("late", [DONE, ERROR])
@pytest.mark.parametrize("idempotent", [False, True])
def test_a_late_report_after_a_later_success_parks_unless_they_share_a_key(late, idempotent):
    d, frozen = judged(idempotent=idempotent)
    d.do("b", DONE)
    d.do("c", DONE)
    d.report(frozen, late)
    assert d.state == ("completed" if idempotent else PARKED)
    if not idempotent:
        for refused in (d.retry, lambda: d.resolve(NOT_DONE)):
            with pytest.raises(Refused):
                refused()
        d.resolve(DONE)
        assert d.state == "completed"


@pytest.mark.parametrize("late", [DONE, ERROR])
def test_a_shared_key_that_has_expired_no_longer_makes_two_effects_one(late):
    d = Driver(idempotent=True, key_ttl=500)
    frozen = d.take("b")
    d.do("b", DONE)
    d.wait(501)
    d.report(frozen, late)
    assert d.cause() == "disputed"


def test_a_late_success_parks_while_a_later_attempt_runs_and_again_when_that_succeeds():
    d, frozen = judged()
    second = d.take("b")
    d.report(frozen, DONE)
    assert d.state == PARKED
    d.resolve(DONE)
    d.report(second, DONE)
    assert (d.state, d.queued) == (PARKED, [])


def test_a_late_error_from_a_judged_attempt_parks_a_failed_run():
    d, frozen = judged(attempts=1)
    d.do("a.compensate", DONE)
    d.report(frozen, ERROR)
    assert d.cause() == "disputed"
    d.retry()
    d.judge()
    assert (d.state, d.queued) == ("failed", [])


def test_a_compensation_that_succeeds_late_is_not_compensated():
    d = Driver(undo={"reconciled": True, "attempts": 1})
    d.do("b", DONE)
    d.do("c", REJECTED)
    frozen = d.take("b.compensate")
    while d.state != PARKED:
        d.do("b.compensate?", NOT_DONE)
    d.report(frozen, DONE)
    assert d.queued == ["a.compensate"]


@pytest.mark.parametrize(("answer", "then"), [(REJECTED, "a.compensate"), (DONE, "b.compensate")])
def test_a_pivot_that_succeeds_after_unwinding_began_parks(answer, then):
    d, frozen = judged(attempts=1, pivot=True)
    d.report(frozen, DONE)
    assert (d.cause(), d.queued) == ("pivot", [])
    d.resolve(answer)
    assert d.queued == [then]


@pytest.mark.parametrize("late", [DONE, ERROR])
def test_a_best_effort_step_without_a_compensation_only_records_late_reports(late):
    d, frozen = judged(attempts=1, best_effort=True, compensated=False)
    d.do("c", DONE)
    effects = d.report(frozen, late)
    assert (d.state, [each.event for each in effects.history]) == (
        "completed",
        [f"late_{late.outcome}"],
    )


def test_a_best_effort_steps_late_success_is_undone_if_the_run_unwinds():
    d, frozen = judged(attempts=1, best_effort=True)
    d.report(frozen, DONE)
    d.do("c", REJECTED)
    assert d.queued == ["b.compensate"]


@pytest.mark.parametrize("claimed", [False, True])
def test_a_late_success_is_compensated_before_older_steps_that_are_not_in_flight(claimed):
    d, frozen = judged(attempts=1)
    older = claimed and d.take("a.compensate")
    d.report(frozen, DONE)
    if older:
        assert d.queued == []
        d.report(older, TRY_AGAIN)
    d.wait(10)
    assert d.queued == ["b.compensate"]
    d.do("b.compensate", DONE)
    d.do("a.compensate", DONE)
    assert d.state == "failed"


def test_a_success_at_the_very_moment_that_the_key_expires_parks_the_run():
    d = Driver(idempotent=True, key_ttl=200)
    frozen = d.take("b")
    d.do("b", DONE)
    d.wait(frozen[1].claimed_at + 200 - d.now)
    d.report(frozen, DONE)
    assert d.cause() == "disputed"
