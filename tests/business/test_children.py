"""A parent never acts on a wrong idea of what its child has done."""

import pytest
from pydantic import SecretStr

import sagas
from sagas import Accepted, Done, Refused, Rejected, TryAgain
from sagas.console.admin_service import AdminService
from tests.business.conftest import JOB, new_saga, states


def family(calls, wire=lambda: None, refund=lambda: None, depth=1):
    """The child waits for a card. Gives it, and the saga at the top, which falls back."""
    child = below = new_saga("child")
    card = child.step(name="card")(lambda ctx: calls.append(ctx.idempotency_key) or Accepted(900))
    card.void(lambda: None)
    card.compensate(idempotent=True)(lambda: refund())
    for level in range(depth):
        parent = new_saga(f"parent{level}")
        step, below = parent.add(below), parent
    step.fallback(name="wire")(lambda: calls.append("wire") or wire())
    return child, parent


@pytest.mark.parametrize("depth", [1, 2])
def test_a_parent_stands_still_while_its_child_has_reopened(sandbox, calls, depth):
    wires, refunds = [None, TryAgain(after=60)], [None, TryAgain(after=600)]
    _, parent = family(calls, wires.pop, refunds.pop, depth)
    run = parent.start(JOB)
    sandbox.advance()
    sagas.reply(calls[0], Rejected())
    sandbox.advance(1)
    sagas.reply(calls[0], Done(), id="late")
    sandbox.advance(300)
    assert ([each.cause for each in run.status().parked], calls[1:]) == (["child"], ["wire"])
    sandbox.finish()
    assert (run.status().state, refunds, wires) == ("completed", [], [])


def test_a_parent_has_no_second_try_while_its_child_has_reopened(sandbox, calls):
    _, parent = family(calls, Rejected, [None, TryAgain(after=600)].pop)
    run = parent.start(JOB)
    sandbox.advance()
    sagas.reply(calls[0], Rejected())
    assert run.wait().state == "failed"
    sagas.reply(calls[0], Done())
    sandbox.advance(1)
    assert not parent.start(JOB, again=True).created


@pytest.mark.parametrize("depth", [1, 2])
def test_a_cancelled_child_rejects_its_step_and_has_no_fallback(sandbox, calls, depth):
    child, parent = family(calls, depth=depth)
    run = parent.start(JOB)
    sandbox.advance()
    child.get("k").cancel()
    status = run.wait()
    assert (status.state, status.failure.code, calls[1:]) == ("failed", "cancelled", [])
    assert states(status)["wire"] == "skipped"


def test_a_handlers_own_code_is_no_cancel(sandbox, calls):
    run = family(calls)[1].start(JOB)
    sandbox.advance()
    sagas.reply(calls[0], Rejected(code="cancelled"))
    assert (run.wait().state, calls[1:]) == ("completed", ["wire"])


def test_a_child_whose_key_is_taken_has_no_fallback(sandbox, calls):
    child, parent = family(calls)
    child.start(JOB)
    assert (parent.start(JOB).wait().failure.code, "wire" in calls) == ("key_taken", False)


def test_only_its_parent_finishes_a_child(sandbox, calls):
    child, parent = family(calls)
    run = parent.start(JOB)
    sandbox.advance()
    assert not child.get("k").status().can_finish
    with pytest.raises(Refused, match=run.id):
        child.get("k").finish()
    run.finish()
    assert (run.wait().state, child.get("k").status().finished_early) == ("completed", True)


@pytest.mark.parametrize("depth", [1, 2])
def test_only_its_parent_gives_a_child_a_second_try(sandbox, calls, depth):
    child, parent = family(calls, Rejected, depth=depth)
    sandbox.run(parent, JOB)
    with pytest.raises(Refused, match=child.get("k").status().parent):
        child.start(JOB, again=True)
    parent.start(JOB, again=True).wait()
    assert len(list(child.runs(key="k"))) == 2


def test_a_second_try_does_not_repeat_the_child_of_a_run_that_fell_back(sandbox, calls):
    child, parent = family(calls)
    other, holds = new_saga("other"), [None, Rejected()]
    other.step(name="hold")(lambda: holds.pop())
    other.add(child)
    assert [sandbox.run(each, JOB).state for each in (parent, other)] == ["completed", "failed"]
    assert other.start(JOB, again=True).wait().failure.code == "key_taken"


@pytest.mark.parametrize("code", ["declined", "deadline", "cancelled"])
def test_a_childs_compensation_learns_why_its_parent_unwinds(sandbox, calls, code):
    child, middle, parent = new_saga("child"), new_saga("middle"), new_saga(deadline=600)
    child.step(name="a")(lambda: None).compensate(lambda failure: calls.append(failure))
    middle.add(child)
    parent.add(middle)
    data = {"card": SecretStr("tok_secret")} if code == "declined" else None
    parent.step(name="grant", delay=60 if data else 900)(lambda: Rejected(code=code, data=data))
    run = parent.start(JOB)
    sandbox.advance()
    if code == "cancelled":
        run.cancel()
    assert run.wait().state == "failed"
    assert [(each.step, each.code, each.data) for each in calls] == [(None, code, data)]
    assert AdminService().view(child.get("k")).state == "failed"
    assert "tok_secret" not in repr(sandbox.engine.runs)
