"""Finishing early, deadlines, and voids."""

import json
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
from typing import Annotated

import pytest
from pydantic import BaseModel, PlainSerializer, SecretBytes, SecretStr
from pydantic_core import to_json

import sagas
from sagas import Accepted, Done, Failure, Finish, Refused, Rejected
from sagas.console.admin_service import AdminService
from tests.business.conftest import JOB, Job, check_errors, new_saga, states


def test_finish_skips_the_rest_and_is_the_output(sandbox, calls):
    saga = new_saga()
    saga.step(name="a")(lambda: Finish(7)).compensate(lambda: calls.append("undone"))
    saga.step(name="b")(lambda: calls.append("b"))
    status = sandbox.run(saga, JOB)
    assert (status.state, status.output, status.finished_early, calls) == ("completed", 7, True, [])
    assert states(status) == {"a": "done", "b": "skipped"}


def test_an_item_finishes_the_run(sandbox, calls):
    saga = new_saga()
    handler = lambda items: calls.append(items) or (Finish(items) if items == 2 else None)  # noqa: E731
    saga.step(name="try", each={"items": "items"}, concurrency=1)(handler)
    status = sandbox.run(saga, {"key": "k", "items": [1, 2, 3]})
    assert (status.state, status.output, calls) == ("completed", 2, [1, 2])
    assert status.result("try") == [None, 2, None]


def test_a_finish_reaches_a_sleeping_child_and_a_handler_that_did_not_expect_it(sandbox, calls):
    child, saga = new_saga("child"), new_saga()
    child.step(name="collect", rounds=3)(lambda: calls.append("charge") or sagas.Again(86400))
    child.on("completed")(taking_collect(calls))
    saga.add(child)
    run = saga.start(JOB)
    sandbox.advance(3600)
    run.finish()
    sandbox.finish()
    assert (run.status().state, calls) == ("completed", ["charge", None])


def taking_collect(calls):
    def tell(collect: int) -> None:
        calls.append(collect)

    return tell


def test_a_best_effort_step_that_may_finish_is_established(sandbox):
    saga = new_saga()

    @saga.step(best_effort=True)
    def voucher() -> Finish[None] | None:
        return Finish()

    saga.step(name="charge")(lambda: None)
    sandbox.inject("voucher", "error_after")
    assert states(sandbox.run(saga, JOB)) == {"voucher": "unknown", "charge": "waiting"}


def test_a_reconcilers_done_finishes_where_the_handler_only_can(sandbox):
    saga = new_saga()

    @saga.step(settle=1)
    def collect() -> Finish[int]:
        return Finish(1)

    collect.reconcile(lambda: Done(1))
    saga.step(name="suspend")(lambda: None)
    sandbox.inject("collect", "error_after")
    assert states(sandbox.run(saga, JOB)) == {"collect": "done", "suspend": "skipped"}


def test_a_finish_outlasts_a_result_that_an_operator_has_to_supply(sandbox):
    saga = new_saga()
    saga.step(name="collect")(lambda: Finish(object()))
    saga.step(name="suspend")(lambda: None)
    assert sandbox.run(saga, JOB).parked[0].cause == "unstorable"
    assert states(saga.get("k").resolve("collect", Done(1)))["suspend"] == "skipped"


def test_a_run_does_not_finish_while_an_outcome_is_unknown(sandbox):
    saga = new_saga()
    saga.step(name="a")(lambda: 1)
    saga.signal("never")
    sandbox.inject("a", "error_after")
    run = saga.start(JOB)
    run.wait()
    assert run.finish(reason="wire").state == "manual_intervention"
    for verb in (run.finish, run.cancel):
        with pytest.raises(Refused, match="told to finish"):
            verb()
    status = run.resolve("a", Done(1))
    assert (status.state, status.output, status.results) == ("completed", None, {"a": 1})


def test_finish_is_refused_if_a_handler_would_lack_its_result(sandbox):
    saga = new_saga()
    saga.signal("go", int)

    @saga.on("completed")
    def tell(go: int) -> None: ...

    with pytest.raises(Refused, match="needs the result of go"):
        saga.start(JOB).finish()


def test_a_parent_undoes_a_child_that_finished_early(sandbox, calls):
    child, saga = new_saga("child"), new_saga()
    child.step(name="a")(lambda: Finish()).compensate(lambda: calls.append("undone"))
    child.step(name="b")(lambda: None).compensate(lambda: calls.append("wrong"))
    saga.add(child)
    saga.step(name="no")(lambda: Rejected())
    assert (sandbox.run(saga, JOB).state, calls) == ("failed", ["undone"])


@pytest.mark.parametrize("where", ["signal", "delay", "pause", "parked"])
def test_a_deadline_unwinds_the_run(sandbox, calls, where):
    saga = new_saga(deadline=600)
    saga.step(name="a")(lambda: None).compensate(lambda failure: calls.append(failure.code))
    when = {"delay": {"delay": 900}, "parked": {"when": lambda: 1 / 0}}.get(where, {})
    saga.signal("b") if where == "signal" else saga.step(name="b", **when)(lambda: None)
    if where == "pause":
        saga.pause("b")
    run = saga.start(JOB)
    sandbox.advance(599)
    assert (calls, round((run.status().deadline - sandbox.now).total_seconds())) == ([], 1)
    sandbox.advance(2)
    assert (run.status().state, calls) == ("failed", ["deadline"])


@pytest.mark.parametrize(("reply", "state"), [(Done(), "completed"), (sagas.TryAgain(), "failed")])
def test_a_pivot_in_flight_decides_a_deadline(sandbox, calls, reply, state):
    saga = new_saga(deadline=60)
    saga.step(name="ship", pivot=True)(
        lambda ctx: calls.append(ctx.idempotency_key) or Accepted(600)
    )
    saga.step(name="mail", delay=600)(lambda: None)
    run = saga.start(JOB)
    sandbox.advance(120)
    assert run.status().state == "pending"
    sagas.reply(calls[0], reply)
    assert (run.wait().state, len(calls)) == (state, 1)


def challenge(calls, void=lambda: None, **options):
    saga = new_saga()

    @saga.step(idempotent=True, **options)
    def charge(ctx: sagas.Context) -> str | Accepted:
        calls.append(ctx.idempotency_key)
        return Accepted(900, data={"id": "pi_1", "secret": SecretStr("cs_secret")})

    @charge.void(idempotent=True)
    def withdraw(ctx: sagas.Context, data: dict) -> None:
        calls.append((data["id"], ctx.action_key == calls[0]))
        return void()

    saga.step(name="ship")(lambda: None)
    return saga


def test_the_application_gets_the_data_and_operators_do_not(sandbox, calls):
    run = challenge(calls).start(JOB)
    sandbox.advance()
    status = run.status()
    assert status.steps["charge"].data["secret"].get_secret_value() == "cs_secret"
    assert status.to_dict()["steps"]["charge"]["data"] == {"id": "pi_1", "secret": "**********"}
    assert b"pi_1" not in to_json(AdminService().view(run))
    assert "cs_secret" not in repr(sandbox.engine.runs)


@pytest.mark.parametrize("pivot", [False, True])
@pytest.mark.parametrize(
    ("verb", "end"),
    [
        (None, ("failed", "timeout")),
        ("cancel", ("failed", "cancelled")),
        ("finish", ("completed", None)),
    ],
)
def test_an_abandoned_challenge_is_sent_once_and_voided(sandbox, calls, verb, end, pivot):
    run = challenge(calls, pivot=pivot).start(JOB)
    sandbox.advance(5)
    if verb:
        getattr(run, verb)()
    status = run.wait(1 if verb else 901)
    assert (status.state, status.failure and status.failure.code) == end
    assert calls[1:] == [("pi_1", True)]


@pytest.mark.parametrize(("pivot", "state"), [(False, "failed"), (True, "completed")])
def test_a_void_that_is_too_late_leaves_the_step_to_its_reply(sandbox, calls, pivot, state):
    run = challenge(calls, Rejected, pivot=pivot).start(JOB)
    sandbox.advance()
    run.cancel()
    sandbox.advance(5)
    assert run.status().steps["charge"].state == "accepted"
    sagas.reply(calls[0], Done("paid"))
    assert run.wait().state == state


def test_nothing_ships_while_a_void_is_unknown_or_once_it_has_succeeded(sandbox, calls):
    run = challenge(calls).start(JOB)
    sandbox.inject("charge.void", "crash_after")
    sandbox.advance(901)
    assert states(sagas.reply(calls[0], Done("paid")) and run.status())["ship"] == "waiting"
    assert run.wait().parked[0].cause == "superseded"
    sandbox.advance(600)
    assert states(run.resolve("charge", Rejected())) == {"charge": "failed", "ship": "skipped"}


def test_a_void_also_speaks_for_a_crashed_attempt_under_the_same_key(sandbox, calls):
    sandbox.inject("charge", "crash_after")
    run = challenge(calls).start(JOB)
    sandbox.advance(30)
    run.cancel()
    sandbox.finish()
    assert (run.status().state, calls[2:]) == ("failed", [("pi_1", True)])


def test_a_reconciler_finds_an_open_request_which_is_then_voided(sandbox, calls):
    saga = new_saga()
    step = saga.step(name="charge", settle=5)(lambda: Accepted(900))
    step.reconcile(lambda: Accepted(900, data="pi_1"))
    step.void(lambda data: calls.append(data))
    sandbox.inject("charge", "error_after")
    assert (sandbox.run(saga, JOB).failure.code, calls) == ("timeout", ["pi_1"])


def test_a_remote_void_gets_the_data_as_a_local_one_does(sandbox, calls):
    saga, data = new_saga(), {"secret": SecretStr("cs"), "amount": Decimal("1.50")}
    step = saga.step(name="charge")(lambda: Accepted(9, data=data))
    step.void(remote="bank.void", queue="bank")(lambda data: None)
    sagas.participant("bank.void")(lambda data: calls.append(data))
    sandbox.run(saga, JOB)
    assert calls == [data]


def test_no_secret_is_spelled_by_data_or_by_its_reason(sandbox):
    class Tier(Enum):
        GOLD = 1

    class Intent(BaseModel):
        secret: Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value)]
        tier: Tier = Tier.GOLD

    def charge(card):
        data = {"intent": Intent(secret="cs_secret"), "said": f"no {card.get_secret_value()}"}
        return Rejected("cs_secret is void", data=data)

    saga = new_saga()
    saga.step(charge)
    status = sandbox.run(saga, JOB)
    assert status.failure.data["intent"] == {"secret": SecretStr("cs_secret"), "tier": 1}
    assert "_secret" not in json.dumps(status.to_dict()) + repr(sandbox.engine.runs)


def test_a_request_that_was_voided_is_retried_under_a_new_key(sandbox, calls):
    saga = new_saga()
    saga.step(name="ship", pivot=True)(lambda: None)
    step = saga.step(name="charge")(lambda ctx: calls.append(ctx.idempotency_key) or Accepted(9))
    step.void(lambda ctx: calls.append(ctx.action_key))
    run = saga.start(JOB)
    run.wait()
    run.retry()
    run.wait()
    assert calls[0] == calls[1] != calls[2] == calls[3]


def test_check_misses_a_void_that_is_gone(sandbox, calls):
    challenge(calls).start(JOB)
    saga = new_saga()
    for name in ("charge", "ship"):
        saga.step(name=name)(lambda: None)
    assert "process.charge.void is gone" in check_errors()[0]


def test_a_failure_reaches_every_handler_and_the_status(sandbox, calls):
    data = {"short": Decimal("1.50"), "card": SecretStr("tok_secret")}
    child, saga = new_saga("child"), new_saga()
    child.step(name="charge")(lambda: Rejected("declined", code="insufficient_funds", data=data))
    saga.step(name="a")(lambda: None).compensate(lambda failure: calls.append(failure))
    saga.add(child)

    @saga.on("failed")
    def tell(failure: Failure) -> None:
        calls.append(failure)

    status = sandbox.run(saga, JOB)
    assert calls == [status.failure] * 2
    assert (status.failure.code, status.failure.data) == ("insufficient_funds", data)
    assert status.input == Job(key="k")
    assert "tok_secret" not in json.dumps(status.to_dict())
    assert b"1.50" not in to_json(AdminService().view(saga.get("k")))


def test_data_that_cannot_be_stored_leaves_the_rejection_standing(sandbox):
    saga = new_saga()
    saga.step(name="a")(lambda: Rejected("no", code="c", data=object()))
    status = sandbox.run(saga, JOB)
    assert status.failure == Failure("a", "no", "c")
    assert "cannot be stored" in status.errors[0].traceback


def holding_itself(secret):
    data = [secret]
    data.append(data)
    return data


@pytest.mark.parametrize(
    "data",
    [
        {"a": SecretStr("SEKRET"), "b": object()},
        {"a": {SecretBytes(b"SEKRET")}, "b": "x" * 5_000_000},
        {"a": SecretStr("SEKRET"), "b": "it was SEKRET"},
        SimpleNamespace(a=SecretStr("SEKRET")),
        holding_itself(SecretStr("SEKRET")),
    ],
)
def test_a_secret_is_masked_whether_or_not_its_data_can_be_stored(sandbox, data):
    saga = new_saga()
    saga.step(name="a")(lambda: Rejected("no SEKRET", code="SEKRET", data=data))
    status = sandbox.run(saga, JOB)
    assert status.failure.reason == "no **********"
    assert "SEKRET" not in repr((status.history, status.errors, sandbox.engine.runs))


def test_a_field_called_failure_keeps_its_name(sandbox, calls):
    class Report(Job):
        failure: str = "theirs"

    saga = sagas.Saga("report", input=Report, key="key")
    saga.step(name="a")(lambda: None).compensate(lambda failure: calls.append(failure))
    saga.step(name="b")(lambda: Rejected())
    sandbox.run(saga, JOB)
    assert calls == ["theirs"]


@pytest.mark.parametrize("by_fallback", [False, True])
def test_a_list_that_is_cut_short_shows_what_its_items_did(sandbox, by_fallback):
    saga = new_saga()
    answers = {1: Rejected() if by_fallback else "paid", 2: Accepted(60)}
    step = saga.step(name="pay", each={"items": "items"}, concurrency=1)(
        lambda items: answers[items]
    )
    step.void(lambda: None)
    step.fallback(name="debit")(lambda: "paid")
    run = saga.start({"key": "k", "items": [1, 2, 3]})
    sandbox.advance()
    status = run.finish()
    assert (status.state, status.finished_early) == ("pending", False)
    assert status.steps["pay"].state == "accepted"
    status = run.wait()
    assert (status.finished_early, status.steps["pay"].state) == (True, "done")
    assert (status.steps["pay"].reason, status.result("pay")) == ("", ["paid", None, None])


def test_a_pivot_that_decides_a_deadline_does_not_fall_back(sandbox, calls):
    saga = new_saga(deadline=60)
    step = saga.step(name="card", pivot=True)(
        lambda ctx: calls.append(ctx.idempotency_key) or Accepted(600)
    )
    step.fallback(name="debit")(lambda: None)
    run = saga.start(JOB)
    sandbox.advance(120)
    sagas.reply(calls[0], Rejected())
    status = run.wait()
    assert (status.failure.code, states(status)) == (
        "deadline",
        {"card": "failed", "debit": "skipped"},
    )
    assert "fell_back" not in [each.event for each in status.history]


def test_a_step_that_a_cancel_has_voided_is_skipped(sandbox, calls):
    run = challenge(calls).start(JOB)
    sandbox.advance()
    run.cancel()
    assert states(run.wait()) == {"charge": "skipped", "ship": "skipped"}
