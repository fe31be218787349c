"""A request that a customer could still pay is never left behind."""

import pytest

import sagas
from sagas import Accepted, Again, Done, Refused, Rejected, TryAgain
from tests.business.conftest import JOB, new_saga


def paid_in_the_round_before(sandbox, calls, void):
    """Round 2 is open when round 1 turns out paid. Gives the run and the key of each round."""
    saga, keys = new_saga(), []

    @saga.step(rounds=3)
    def card(ctx: sagas.Context) -> str | Again | Accepted:
        keys.append(ctx.idempotency_key)
        return Again() if ctx.round == 1 else Accepted(900)

    card.compensate(lambda ctx: calls.append(("refund", ctx.action_key)))
    if void:
        card.void(lambda ctx: calls.append(("void", ctx.action_key)) or void())
    run = saga.start(JOB)
    sandbox.advance()
    sagas.reply(keys[0], Done("paid"))
    return run, keys


@pytest.mark.parametrize("cancel", [False, True])
def test_it_is_voided_while_the_run_is_parked(sandbox, calls, cancel):
    run, keys = paid_in_the_round_before(sandbox, calls, lambda: None)
    sandbox.advance()
    assert (run.status().parked[0].cause, calls) == ("disputed", [("void", keys[1])])
    if cancel:
        run.cancel()
    run.resolve("card", Done("paid"))
    assert run.wait().state == ("failed" if cancel else "completed")
    assert calls[1:] == [("refund", keys[0])] * cancel


@pytest.mark.parametrize(
    ("answer", "state"), [(None, "completed"), (Rejected(), "manual_intervention")]
)
def test_a_resolved_run_waits_for_the_void(sandbox, calls, answer, state):
    answers = [answer, TryAgain(after=60)]
    run, _ = paid_in_the_round_before(sandbox, calls, answers.pop)
    sandbox.advance()
    assert run.resolve("card", Done("paid")).state == "pending"
    assert (run.wait().state, len(calls)) == (state, 2)


def test_a_void_that_is_unknown_is_not_sent_again(sandbox, calls):
    run, _ = paid_in_the_round_before(sandbox, calls, sagas.Unknown)
    sandbox.finish()
    assert (run.resolve("card", Done("paid")).parked[0].operation, len(calls)) == ("card.void", 1)


@pytest.mark.parametrize("void", [None, Rejected])
@pytest.mark.parametrize("closed_by", ["reply", "time"])
def test_no_repair_completes_the_run_while_it_is_open(sandbox, calls, void, closed_by):
    run, keys = paid_in_the_round_before(sandbox, calls, void)
    sandbox.advance()
    with pytest.raises(Refused, match="attempt 2 of card is still open"):
        run.resolve("card", Done("paid"))
    sagas.reply(keys[1], Rejected()) if closed_by == "reply" else sandbox.advance(901)
    assert run.resolve("card", Done("paid")).state == "completed"


@pytest.mark.parametrize("verb", ["cancel", "finish"])
@pytest.mark.parametrize(("old_workers_for", "voided_within"), [(0, 0), (30, 10)])
def test_a_void_that_the_caller_lacks_is_sent(sandbox, calls, verb, old_workers_for, voided_within):
    def deploy():
        saga = new_saga()
        return saga, saga.step(name="card")(lambda: Accepted(3600))

    run = deploy()[0].start(JOB)
    sandbox.advance()
    getattr(run, verb)()
    if old_workers_for:
        sandbox.advance(old_workers_for)
    deploy()[1].void(lambda: calls.append("void"))
    sandbox.advance(voided_within + 0.1)
    assert calls == ["void"]
