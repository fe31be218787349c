import pytest
from pydantic import BaseModel

import sagas
from sagas import Context, Done, Failure, Rejected, Retry, TryAgain
from sagas.console import diagram
from sagas.console.admin_service import AdminService
from sagas.testing import explore
from tests.business.conftest import JOB, check_errors, new_saga, states


class RoomA(BaseModel):
    number: int


class RoomB(BaseModel):
    code: str


def booking(calls, first=None, last=None, **options):
    saga = new_saga()

    @saga.step(**options)
    def room(items) -> RoomA:
        calls.append("a")
        return first or (
            RoomA(number=1) if items == 1 else Rejected("full", code="sold_out", data=[1])
        )

    @room.fallback
    def other(failure: Failure) -> RoomB:
        calls.append((failure.step, failure.code, failure.data))
        return RoomB(code="b")

    room.compensate(lambda result: calls.append(result))
    other.compensate(lambda result: calls.append(result))
    saga.step(name="pay")(lambda room: last or repr(room))
    return saga


def test_its_result_stands_for_the_steps_with_its_own_type(sandbox, calls):
    status = sandbox.run(booking(calls), JOB)
    assert calls == ["a", ("room", "sold_out", [1])]
    assert status.results == {"room": RoomB(code="b"), "pay": "RoomB(code='b')"}
    assert status.to_dict()["results"]["room"] == {"code": "b"}
    assert states(status) == {"room": "failed", "other": "done", "pay": "done"}
    assert "s0 -- else --> s1" in diagram.of_saga(AdminService(), "process")


@pytest.mark.parametrize(("first", "undone"), [(None, RoomB(code="b")), (RoomA(number=1),) * 2])
def test_only_what_took_effect_is_compensated(sandbox, calls, first, undone):
    assert sandbox.run(booking(calls, first, Rejected()), JOB).state == "failed"
    assert [each for each in calls if isinstance(each, BaseModel)] == [undone]


def test_each_item_falls_back_by_itself(sandbox, calls):
    saga = booking(calls, last=Rejected(), each={"items": "items"}, concurrency=2)
    status = sandbox.run(saga, {"key": "k", "items": [1, 2, 1] * 20})
    rooms = [RoomA(number=1), RoomB(code="b"), RoomA(number=1)] * 20
    assert (status.state, status.result("room")) == ("failed", rooms)
    assert sorted(map(repr, (e for e in calls if isinstance(e, BaseModel)))) == sorted(
        map(repr, rooms)
    )
    assert len(status.steps["other"].items) == 20


def test_running_out_of_attempts_falls_back(sandbox, calls):
    sandbox.run(booking(calls, TryAgain(), retry=Retry(2)), JOB)
    assert calls == ["a", "a", ("room", "out_of_attempts", None)]


@pytest.mark.parametrize("best_effort", [False, True])
def test_an_unknown_outcome_does_not_fall_back(sandbox, calls, best_effort):
    saga = new_saga()
    step = saga.step(name="room", best_effort=best_effort)(lambda: None)
    step.fallback(name="other")(lambda: calls.append("b"))
    sandbox.inject("room", "error_after")
    run = saga.start(JOB)
    assert (run.wait().state, calls) == ("manual_intervention", [])
    sandbox.advance(61)
    run.resolve("room", Rejected())
    assert (run.wait().state, calls) == ("completed", ["b"])


def test_a_cancel_does_not_fall_back(sandbox, calls):
    sandbox.inject("room", "cancel")
    assert (sandbox.run(booking(calls), JOB).state, calls) == ("failed", ["a"])


@pytest.mark.parametrize("answer", [Rejected(), Done("a")])
def test_a_late_success_beside_the_fallbacks_parks(sandbox, answer):
    saga = new_saga()
    step = saga.step(name="room", settle=1, retry=Retry(1))(lambda: "a")
    step.reconcile(lambda: sagas.NotDone())
    step.fallback(name="other")(lambda: "b")
    sandbox.inject("room", "freeze")
    status = sandbox.run(saga, JOB)
    assert [(each.operation, each.cause) for each in status.parked] == [("room", "superseded")]
    sandbox.advance(10)
    status = saga.get("k").resolve("room", answer)
    assert (status.state, status.output) == ("completed", "b")


def test_a_signal_and_a_child_fall_back_and_a_parent_reads_the_result(sandbox):
    child, saga = new_saga("child"), new_saga()
    child.step(name="no")(lambda: Rejected("no", code="why", data={"a": 1}))
    saga.signal("approval", bool, timeout=60).fallback(name="escalate")(
        lambda failure: failure.code
    )
    saga.add(child).fallback(name="by_hand")(lambda failure: [failure.code, failure.data])
    parent = new_saga("parent")
    parent.add(saga)
    expected = {"approval": "timeout", "child": ["why", {"a": 1}]}
    assert sandbox.run(parent, JOB).output == expected


def test_a_step_that_is_added_twice_has_its_fallback_twice(sandbox):
    step = sagas.step(name="post")(lambda: Rejected())

    @step.fallback
    def spare(ctx: Context) -> str:
        return ctx.step

    saga = new_saga()
    saga.add(step, name="debit")
    saga.add(step, name="credit")
    assert sandbox.run(saga, JOB).results == {"debit": "debit-spare", "credit": "credit-spare"}


@pytest.mark.parametrize("change", ["renamed", "retired", "removed", "inserted"])
def test_a_deploy_undoes_the_fallback_that_ran(sandbox, calls, change):
    def deploy(change=None):
        saga = new_saga()
        step = saga.step(name="room")(lambda: Rejected())
        if change == "inserted":
            step = step.fallback(name="new")(lambda: "n")
            step.compensate(lambda: calls.append("wrong"))
        if change != "removed":
            names = {"name": "second", "was": "other"} if change == "renamed" else {"name": "other"}
            other = step.fallback(**names)(lambda: "b")
            other.compensate(lambda result: calls.append(result))
            if change == "retired":
                saga.retire(other)
        saga.signal("go")
        return saga

    run = deploy().start(JOB)
    sandbox.advance()
    saga = deploy(change)
    if change == "removed":
        assert "process.other.compensate is gone" in check_errors()[0]
        return
    assert (check_errors(), run.status().result("room")) == ([], "b")
    run.cancel()
    assert (run.wait().state, calls) == ("failed", ["b"])
    assert ("other" in saga.start({"key": "new"}).status().steps) == (change != "retired")


def test_a_remote_fallback_gets_the_failure_and_has_rounds(sandbox):
    saga = new_saga()
    step = saga.step(name="room")(lambda card: Rejected("no", code="full", data={"card": card}))

    @step.fallback(remote="hotel.book", queue="hotel", rounds=2)
    def other(failure: Failure) -> str: ...

    saga.step(name="skipped")(lambda: "ran")

    @sagas.participant("hotel.book")
    def book(ctx: Context, failure: Failure) -> sagas.Finish[str] | sagas.Again:
        ctx.progress(ctx.round, 2)
        if ctx.round == 1:
            return sagas.Again(carry=failure.data["card"])
        return sagas.Finish(f"{failure.code} {ctx.carry.get_secret_value()[:3]}")

    status = sandbox.run(saga, JOB)
    assert (status.output, status.steps["other"].progress) == ("full tok", (2, 2))


def test_every_failure_of_a_pivot_with_two_fallbacks():
    booked = {}
    saga = new_saga()

    def book(ctx: Context) -> None:
        booked[ctx.idempotency_key] = ctx.step

    first = saga.step(name="a", idempotent=True, pivot=True)(book)
    first.fallback(name="b", idempotent=True)(book).fallback(name="c", idempotent=True)(book)

    def invariant(_, status):
        assert len(booked) <= (status.state != "failed")
        assert booked or status.state != "completed"

    assert explore(saga, JOB, world=booked.clear, invariant=invariant).unreached == []
