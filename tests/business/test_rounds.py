import json
from datetime import date

import pytest
from pydantic import SecretStr

import sagas
from sagas import Accepted, Again, Context, Done, NotDone, Refused, Retry, TryAgain
from tests.business.conftest import JOB, new_saga


def test_each_round_has_a_new_key_a_fresh_budget_and_the_carry(sandbox, calls):
    saga = new_saga()

    @saga.step(rounds=3, retry=Retry(2))
    def poll(ctx: Context) -> str | Again:
        calls.append((ctx.round, ctx.carry, ctx.idempotency_key))
        if ctx.attempt % 2:
            raise TryAgain
        return (
            "ready" if ctx.round == 3 else Again(after=600, carry={"day": date(2030, 1, ctx.round)})
        )

    run = saga.start(JOB)
    sandbox.advance(10)
    step = run.status().steps["poll"]
    assert (step.state, step.round, sandbox.engine.ready) == ("waiting", 2, {})
    assert 590 <= (step.until - sandbox.now).total_seconds() <= 600
    assert run.wait().output == "ready"
    days = [None, {"day": date(2030, 1, 1)}, {"day": date(2030, 1, 2)}]
    assert [each[:2] for each in calls[::2]] == list(enumerate(days, 1))
    assert calls[::2] == calls[1::2]
    assert len({key for *_, key in calls}) == 3


def test_out_of_rounds_is_a_rejection_and_a_retry_has_a_new_key(sandbox, calls):
    saga = new_saga()
    saga.step(name="ship", pivot=True)(lambda: None)
    saga.step(name="poll", rounds=2)(lambda ctx: calls.append(ctx.idempotency_key) or Again())
    run = saga.start(JOB)
    assert run.wait().failure.code == "out_of_rounds"
    run.retry()
    assert (run.wait().state, len(set(calls))) == ("manual_intervention", 3)


def test_no_round_begins_while_a_reply_is_lost(sandbox, calls):
    saga = new_saga()
    saga.step(name="collect", rounds=2)(lambda ctx: calls.append(ctx.round) or Again())
    sandbox.inject("collect", "error_after")
    run = saga.start(JOB)
    assert (run.wait().parked[0].cause, calls) == ("unknown", [1])
    sandbox.advance(61)
    run.resolve("collect", Again(after=5))
    assert (run.wait().failure.code, calls) == ("out_of_rounds", [1, 2])


def test_again_raised_over_a_lost_reply_is_unknown(sandbox):
    saga = new_saga()

    @saga.step(rounds=2)
    def collect():
        try:
            raise TimeoutError
        except TimeoutError as error:
            raise Again from error

    assert sandbox.run(saga, JOB).parked[0].cause == "unknown"


@pytest.mark.parametrize(("found", "rounds"), [(Again(), [1, 2]), (NotDone(), [1, 1, 2])])
def test_a_reconciler_ends_the_round_or_has_it_repeated(sandbox, calls, found, rounds):
    saga = new_saga()
    step = saga.step(name="collect", rounds=2, settle=5)(
        lambda ctx: calls.append(ctx.round) or Again()
    )
    step.reconcile(lambda: found)
    sandbox.inject("collect", "error_after")
    sandbox.run(saga, JOB)
    assert calls == rounds


def test_a_success_in_a_round_long_past_parks(sandbox, calls):
    saga = new_saga()
    saga.step(name="collect", rounds=9)(
        lambda ctx: calls.append(ctx.idempotency_key) or Accepted(60)
    )
    run = saga.start(JOB)
    for number in range(4):
        sandbox.advance()
        assert sagas.reply(calls[number], Again(), id=number)
    sandbox.advance()
    assert not sagas.reply(calls[0], Again(), id=0)
    assert sagas.reply(calls[0], Done("paid"), id="late")
    assert run.status().parked[0].cause == "disputed"


def test_again_without_rounds_parks_until_a_deploy_gives_them(sandbox):
    def deploy(**options):
        saga = new_saga()
        saga.step(name="poll", **options)(lambda ctx: Again() if ctx.round == 1 else "ready")
        return saga

    run = deploy().start(JOB)
    assert "has no rounds=" in run.wait().parked[0].reason
    deploy(rounds=2)
    run.retry()
    assert run.wait().output == "ready"


def test_a_carry_that_cannot_be_stored_parks_and_a_secret_one_is_masked(sandbox):
    saga = new_saga()
    carries = [SecretStr("cursor_secret"), object()]
    saga.step(name="poll", rounds=3)(lambda ctx: Again(carry=carries[ctx.round - 1]))
    status = sandbox.run(saga, JOB)
    assert "the carry of Again cannot be stored" in status.parked[0].reason
    assert status.payloads()["carry"] == {"poll": "**********"}
    assert "cursor_secret" not in json.dumps(status.to_dict()) + repr(sandbox.engine.runs)


@pytest.mark.parametrize("how", ["round", "delay", "backoff", "items"])
def test_wake_ends_a_sleep(sandbox, calls, how):
    first = {"round": Again(after=900), "backoff": TryAgain(after=900)}.get(how, "done")
    saga, options = new_saga(), {"delay": 900} if first == "done" else {}
    if how == "items":
        options |= {"each": {"items": "items"}, "concurrency": 1}
    saga.step(name="act", rounds=2, **options)(
        lambda ctx, items: first if ctx.attempt == 1 else "done"
    )
    run = saga.start({"key": "k", "items": [1, 2]})
    sandbox.advance(10)
    assert run.wake(by="ann").history[-1].by == "ann"
    assert run.wait(1).state == "completed"
    with pytest.raises(Refused, match="nothing to wake"):
        run.wake()


def test_wake_does_not_shorten_settle(sandbox):
    saga = new_saga()
    saga.step(name="act", idempotent=True, settle=600)(lambda: sagas.Rejected())
    sandbox.inject("act", "error_before")
    run = saga.start(JOB)
    sandbox.advance(10)
    with pytest.raises(Refused, match="not waiting for a delay"):
        run.wake()


@pytest.mark.parametrize("fewer", [{"rounds": 2}, {}])
def test_a_deploy_with_fewer_rounds_reaches_a_run_that_sleeps(sandbox, calls, fewer):
    def deploy(**options):
        saga = new_saga()
        saga.step(name="ship", pivot=True)(lambda: None)
        saga.step(name="card", **options)(
            lambda ctx: calls.append(ctx.idempotency_key) or (Again(600) if len(calls) < 4 else 1)
        )
        return saga

    run = deploy(rounds=5).start(JOB)
    sandbox.advance(1500)
    deploy(**fewer)
    status = run.wait()
    assert (status.failure.code, status.steps["card"].round, len(calls)) == ("out_of_rounds", 3, 3)
    run.retry()
    assert (run.wait().state, len(set(calls))) == ("completed", 4)
