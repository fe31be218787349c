"""Nothing is decided on an outcome that is unknown, or on a reply that may not be a repeat."""

import pytest
from pydantic import BaseModel, create_model

import sagas
from sagas import Done, Flow, NotDone, Saga


class Trip(BaseModel):
    ref: str


def with_first_choice(booked, name="trip"):
    saga = Saga(name, input=Trip, key="ref")

    @saga.step(best_effort=True)
    def first() -> str:
        booked.append("first")
        raise TimeoutError

    return saga


def decided_by(how, booked):
    saga = with_first_choice(booked)

    def second(first: str | None) -> None:
        booked.extend([] if first else ["second"])

    def is_missing(first: str | None) -> bool:
        return first is None

    if how == "when":
        saga.step(name="second", when=is_missing)(lambda: booked.append("second"))
    elif how == "handler":
        saga.step(second)
    elif how == "hook":
        saga.on("completed")(second)
    else:
        parent = Saga("parent", input=Trip, key="ref")
        parent.add(saga)
        parent.step(name="second")(lambda trip: second(trip["first"]))
        return parent, saga
    return saga, saga


@pytest.mark.parametrize("how", ["when", "handler", "hook", "parent"])
def test_a_result_that_is_named_is_established_first(sandbox, how):
    root, saga = decided_by(how, booked := [])
    assert sandbox.run(root, {"ref": "a"}).state == "manual_intervention"
    saga.get("a").resolve("first", Done("booked"))
    sandbox.finish()
    assert (root.get("a").status().state, booked) == ("completed", ["first"])


def test_a_result_that_nothing_names_never_parks(sandbox):
    saga = with_first_choice([])
    saga.step(name="next")(lambda: None)
    assert sandbox.run(saga, {"ref": "a"}).state == "completed"


@pytest.mark.parametrize(
    ("found", "booked"), [(Done("booked"), []), (sagas.Rejected(), ["second"])]
)
def test_nor_is_it_guessed_at_once_a_deploy_names_it(sandbox, found, booked):
    def define(second):
        saga = with_first_choice([])
        saga.signal("go")
        saga.step(name="second")(second)
        return saga

    def second(first: str | None) -> None:
        seen.extend([] if first else ["second"])

    seen, run = [], define(lambda: None).start({"ref": "a"})
    sandbox.advance(3600)
    define(second)
    run.send("go")
    sandbox.finish()
    assert "outcome of first is unknown" in run.status().failure.reason
    run.resolve("first", found)
    run.retry()
    sandbox.finish()
    assert (run.status().state, seen) == ("completed", booked)


def test_a_failure_event_is_not_emitted_on_a_guess(sandbox):
    ended, undone, missed = (create_model(name, ref=str) for name in ("Ended", "Undone", "Missed"))
    flow = Flow("flow", starts=Trip, key="ref", completes=ended, fails=undone)

    @flow.subscribe(Trip, best_effort=True, failure=missed)
    def first() -> None:
        raise TimeoutError

    status = sandbox.run(flow, {"ref": "a"})
    assert [each.name for each in status.events] == ["Trip"]
    assert status.parked[0].cause == "unknown"


@pytest.mark.parametrize("id", [{}, {"id": None}, {"id": ""}])
@pytest.mark.parametrize("attempts", [1, 2])
def test_a_second_success_without_an_id_is_a_repeat_only_after_one_attempt(sandbox, id, attempts):
    saga = Saga("trip", input=Trip, key="ref")
    book = saga.step(name="book", settle=1)(lambda: sagas.Accepted(within=100))
    book.reconcile(lambda: NotDone())
    run = saga.start({"ref": "a"})
    while run.status().steps["book"].attempts < attempts:
        sandbox.advance(10)
    key = run.status().steps["book"].idempotency_key
    assert [sagas.reply(key, Done(), **id) for _ in "123"] == [True, attempts > 1, False]
    assert [each.cause for each in run.status().parked] == ["disputed"] * (attempts - 1)


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("denied_by", ["reply", "handler", None])
@pytest.mark.parametrize("ids", ["12", "11", [None, None]])
def test_two_successes_after_a_resend_are_disputed(sandbox, idempotent, denied_by, ids):
    saga, said = Saga("trip", input=Trip, key="ref"), [NotDone()] * (denied_by == "handler")
    saga.step(name="book", idempotent=idempotent)(
        lambda: said.pop() if said else sagas.Accepted(within=600)
    )
    run = saga.start({"ref": "a"})
    sandbox.advance(5)
    key = run.status().steps["book"].idempotency_key
    if denied_by == "reply":
        sagas.reply(key, NotDone(), id="0")
    sandbox.advance(30)
    for id in ids:
        sagas.reply(key, Done(), id=id)
    may_be_two = denied_by if ids == "12" else ids != "11" and denied_by == "reply"
    expected = ["disputed"] if may_be_two and not idempotent else []
    assert [each.cause for each in run.status().parked] == expected
