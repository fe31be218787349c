"""Combinations that make no sense fail at import, with the reason."""

from decimal import Decimal

import pytest
from pydantic import BaseModel

import sagas
from sagas import Again, DefinitionError, Finish, InvalidInput
from tests.business.conftest import JOB, Job, new_saga


def again() -> int | Again: ...
def finishes() -> int | Finish[int]: ...
def plain() -> None: ...
def tell(last: int) -> None: ...
def wants_failure(failure) -> None: ...


class Priced(Job):
    price: Decimal
    state: str


class End(BaseModel):
    pass


class Fails(BaseModel):
    pass


def subscriber(handler):
    flow = sagas.Flow("flow", starts=Job, key="key", completes=End, fails=Fails)
    return flow.subscribe(Job)(handler)


def skipped_result(saga):
    saga.step(finishes)
    saga.step(name="last")(lambda: 1)
    saga.on("completed")(tell)


def other_type(saga):
    def text() -> str: ...

    saga.step(name="last")(finishes).fallback(text)
    saga.step(tell)


CASES = {
    "after a fallback: tell takes last: int": other_type,
    "give it rounds=": lambda saga: saga.step(again),
    "rounds must be a whole number": lambda saga: saga.step(rounds=0)(again),
    "only a step has rounds": lambda saga: saga.step(plain).compensate(again),
    "unknown option 'rounds'": lambda saga: saga.step(plain).compensate(rounds=2)(plain),
    "only a step of a saga can": lambda saga: subscriber(finishes),
    "takes no fallback": lambda saga: subscriber(plain).fallback(plain),
    "takes no pivot; give that to its step": lambda saga: saga.step(plain).fallback(pivot=True)(
        finishes
    ),
    "already has a step 'plain'": lambda saga: saga.step(plain).fallback(plain),
    "is a step already": lambda saga: saga.step(plain).fallback(sagas.step(finishes)),
    "is added with its step": lambda saga: saga.add(saga.step(plain).fallback(finishes)),
    "nothing to void": lambda saga: saga.step(atomic=True)(plain).void(plain),
    "names 'failure'": lambda saga: saga.step(wants_failure),
    "annotate it to accept None": skipped_result,
    "which is a secret": lambda _: new_saga(labels=["card"]),
    "Did you mean 'tenant'": lambda _: new_saga(fair_by="tenants"),
    "is not text": lambda _: sagas.Saga("s", input=Priced, key="key", labels=["price"]),
    "cannot be a label": lambda _: sagas.Saga("s", input=Priced, key="key", labels=["state"]),
    "deadline must be": lambda _: new_saga(deadline=0),
}


@pytest.mark.parametrize("reason", CASES)
def test_it_is_refused(reason):
    with pytest.raises(DefinitionError, match=reason):
        CASES[reason](new_saga())


@pytest.mark.parametrize("given", [{"priority": n} for n in (0, 6, True, "1")] + [{"again": "no"}])
def test_a_bad_option_starts_nothing(sandbox, given):
    saga = new_saga()
    saga.step(plain)
    with pytest.raises(InvalidInput, match=next(iter(given))):
        saga.start(JOB, **given)
    assert list(saga.runs()) == []
