import pytest
from pydantic import BaseModel, SecretStr

import sagas
from sagas import DefinitionError, Saga
from sagas.definition import preparing
from sagas.testing import Sandbox


class Trip(BaseModel):
    ref: str
    guests: list[str] = []
    beds: list[int] = []
    card: SecretStr = SecretStr("x")


def saga(name="trip", **options):
    made = Saga(name, input=Trip, key="ref", **options)
    made.add(step(), name="a")
    made.add(step(), name="b", needs=[])
    return made


def step(function=lambda: None, **options):
    return sagas.step(name="s", **options)(function)


def then(first, second):
    made = saga()
    made.add(first[0], name="c", **first[1])
    made.add(second[0], name="d", **second[1])


def its_own_grandchild():
    one, other = saga("one"), saga("other")
    one.add(other)
    other.add(one)


def takes_c(c: int) -> None: ...


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: saga().add(step(), needs=["s"]), "cycle"),
        (lambda: saga().add(step(lambda a: None), needs=["b"]), "add it to needs="),
        (lambda: saga().add(step(), needs=["b"], when=lambda a: True), "add it to needs="),
        (lambda: saga().add(step(pivot=True), needs=["b"]), "needs every earlier step, also 'a'"),
        (lambda: then((step(pivot=True), {}), (step(), {"needs": ["a"]})), "must need it"),
        (lambda: then((step(), {"when": lambda: True}), (step(takes_c), {})), "accept None"),
        (lambda: saga().add(step(), when=lambda gests: True), "Did you mean 'guests'"),
        (lambda: saga().add(step(), when=True), "plain function"),
        (lambda: saga().add(step(), delay="soon"), "seconds or a timedelta"),
        (lambda: saga().add(step(), each="guests"), "each maps a parameter"),
        (lambda: saga().add(step(), each={"guest": "guests"}), "not one of its parameters"),
        (lambda: saga().add(step(), concurrency=2), "goes with each="),
        (
            lambda: saga().add(step(lambda g: g), each={"g": "guests"}, concurrency=0),
            "from 1 to 100",
        ),
        (
            lambda: saga().add(step(lambda g: g, pivot=True), each={"g": "guests"}),
            "cannot have each",
        ),
        (lambda: saga().add(step(), wen=bool), "Did you mean 'when'"),
        (lambda: step(rate_limit="fast"), "like '10/s'"),
        (lambda: step(max_in_flight=0), "whole number"),
        (lambda: saga(locks=["a:{reff}"]), "Did you mean 'ref'"),
        (lambda: saga(locks=["a:{ref.__class__}"]), "not an input field"),
        (lambda: saga(locks=["a:{ref"]), "is not like"),
        (lambda: saga(locks=["a:{card}"]), "is a secret"),
        (lambda: saga(locks=["a"]).add(saga("child", locks=["b"])), "could deadlock"),
        (its_own_grandchild, "its own child"),
        (lambda: saga().add(saga("child")).compensate(lambda: None), "own compensations"),
    ],
)
def test_wrong_shapes_fail_at_import(define, message):
    with pytest.raises(DefinitionError, match=message):
        define()


def test_lists_past_the_limit_or_of_different_lengths_are_refused(monkeypatch):
    monkeypatch.setattr(preparing, "MAX_ITEMS", 3)
    trip = saga()
    trip.add(step(lambda guest, bed: [guest, bed]), each={"guest": "guests", "bed": "beds"})
    trip.add(step(lambda s: s * 2), name="doubled")
    trip.add(step(lambda pair: None), name="t", each={"pair": "doubled"})
    with Sandbox() as sandbox:
        with pytest.raises(
            sagas.InvalidInput, match="guests has 4 items, more than the limit of 3"
        ):
            trip.start({"ref": "1", "guests": list("abcd")})
        uneven = sandbox.run(trip, {"ref": "2", "guests": ["a"]})
        grown = sandbox.run(trip, {"ref": "3", "guests": ["a", "b"], "beds": [1, 2]})
    assert str(uneven.failure) == "s: guests and beds have different lengths"
    assert grown.result("s") == [["a", 1], ["b", 2]]
    assert "doubled has 4 items" in grown.failure.reason


def test_a_condition_is_asked_once_and_one_that_raises_parks_the_run():
    trip, answers = saga(), [True]
    trip.add(step(idempotent=True), when=lambda: answers.pop())
    with Sandbox() as sandbox:
        sandbox.inject("s", "error_before")
        assert sandbox.run(trip, {"ref": "1"}).steps["s"].attempts == 2
        assert "its when raised IndexError" in sandbox.run(trip, {"ref": "2"}).failure.reason
        answers.append(False)
        trip.get("2").retry()
        assert trip.get("2").wait().steps["s"].state == "skipped"


def test_a_run_in_flight_parks_if_a_deploy_takes_each_away():
    before, calls = saga(), []
    before.add(step(lambda guest: None), each={"guest": "guests"}, when=lambda: True)
    with Sandbox():
        run = before.start({"ref": "1", "guests": ["a", "b"]})
        saga().add(step(lambda guests: calls.append(guests)), when=lambda: True)
        assert ("gained or lost each=" in run.wait().failure.reason, calls) == (True, [])
