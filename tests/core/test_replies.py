"""Answers that come later, and services that have no lease."""

import pytest

from sagas import Refused
from sagas.core.events import Answer, ClaimRequested, Outcome, Reply, Report
from tests.core.driver import (
    DONE,
    ERROR,
    HOUR,
    LEASE,
    PARKED,
    REJECTED,
    TIMEOUT,
    TRY_AGAIN,
    Driver,
)

ACCEPTED = Answer(Outcome.ACCEPTED, after=HOUR)


def reply(d, answer, id="", key=0):
    return d.apply(Reply("b", key, id, answer))


def test_an_accepted_attempt_needs_no_lease_and_is_unknown_only_after_within():
    d = Driver()
    d.do("b", ACCEPTED)
    d.wait(HOUR - 1)
    assert (d.state, d.queued) == ("pending", [])
    d.wait(2)
    assert d.cause() == "unknown"
    reply(d, DONE)
    assert d.queued == ["c"]


def test_cancel_waits_for_the_reply_and_then_compensates():
    d = Driver()
    d.do("b", ACCEPTED)
    d.cancel()
    assert d.queued == []
    reply(d, DONE)
    assert d.queued == ["b.compensate"]


@pytest.mark.parametrize("report", [ACCEPTED, ERROR, TRY_AGAIN])
def test_an_early_rejection_speaks_for_the_attempt(report):
    d = Driver()
    taken = d.take("b")
    reply(d, REJECTED)
    d.report(taken, report)
    d.do("a.compensate", DONE)
    assert d.state == "failed"


def test_a_repeated_try_again_does_not_speak_for_the_next_attempt():
    d = Driver()
    d.do("b", ACCEPTED)
    reply(d, TRY_AGAIN, "first")
    d.do("b", ACCEPTED)
    assert not reply(d, TRY_AGAIN, "first")
    d.wait(HOUR / 2)
    assert d.queued == []


def test_a_rejection_that_could_be_about_either_attempt_is_not_believed():
    d = Driver(idempotent=True)
    d.do("b", ACCEPTED)
    d.wait(HOUR)
    d.do("b", ACCEPTED)
    reply(d, REJECTED)
    assert not d.run.unwinding
    reply(d, DONE)
    assert d.queued == ["c"]


def test_two_successes_for_two_attempts_park_the_run():
    d = Driver(reconciled=True)
    d.do("b", ACCEPTED)
    d.wait(HOUR)
    d.judge()
    d.do("b", ACCEPTED)
    reply(d, DONE, "one")
    assert d.state == "pending"
    reply(d, DONE, "another")
    assert d.cause() == "disputed"


def test_an_acceptance_from_an_attempt_that_was_judged_not_done_parks_the_run():
    d = Driver(reconciled=True)
    frozen = d.take("b")
    d.wait(TIMEOUT)
    d.judge()
    d.report(frozen, ACCEPTED)
    assert d.cause() == "disputed"


def test_a_reply_to_what_was_never_sent_is_refused():
    with pytest.raises(Refused, match="no request under this key"):
        reply(Driver(), DONE)


def test_a_remote_attempt_lasts_until_its_deadline():
    d = Driver(remote="s.b")
    d.take("b")
    d.wait(TIMEOUT - 1)
    assert TIMEOUT - 1 > LEASE
    assert d.state == "pending"
    d.wait(1)
    assert d.state == PARKED


@pytest.mark.parametrize("asks_again", [False, True])
def test_a_remote_claim_made_ahead_lapses_unless_its_service_asks_again(asks_again):
    d = Driver(remote="s.b", idempotent=True)
    d.apply(ClaimRequested("b", False, 1, "token", LEASE, ahead=True))
    for ahead in (True, not asks_again):
        d.apply(ClaimRequested("b", False, 1, "token", LEASE, ahead=ahead))
    d.wait(TIMEOUT - 1)
    assert d.queued == ([] if asks_again else ["b"])


def test_a_request_for_a_claim_that_comes_after_its_withdrawal_is_not_granted():
    d = Driver(remote="s.b")
    d.apply(Report("b", "token", Answer(Outcome.HANDED_BACK)))
    assert not d.apply(ClaimRequested("b", False, 1, "token", 0))
    assert d.apply(ClaimRequested("b", False, 1, "another", 0))


def test_only_a_service_that_still_has_its_barrier_gets_the_resend():
    d = Driver(remote="s.b")
    d.apply(ClaimRequested("b", False, 1, "one", 0, guarded=True))
    d.wait(TIMEOUT)
    d.wait_for("b")
    assert not d.apply(ClaimRequested("b", False, 2, "two", 0, guarded=False))
    d.apply(ClaimRequested("b", False, 2, "three", 0, guarded=True))
    d.apply(Report("b", "three", REJECTED))
    assert d.queued == ["a.compensate"]


def test_a_compensation_waits_for_an_accepted_attempt_that_the_reply_may_not_be_about():
    d = Driver(idempotent=True)
    d.do("b", ACCEPTED)
    d.wait(HOUR)
    d.do("b", ACCEPTED)
    d.cancel()
    reply(d, DONE)
    assert d.wait_for("b.compensate") > HOUR


def test_an_error_that_comes_as_the_key_expires_beside_another_attempt_parks_the_run():
    d = Driver(idempotent=True, reconciled=True, key_ttl=200)
    frozen = d.take("b")
    d.wait(LEASE)
    d.do("b?", ERROR)
    d.do("b", ERROR)
    d.wait(150)
    d.report(frozen, ERROR)
    assert d.cause() == "disputed"
