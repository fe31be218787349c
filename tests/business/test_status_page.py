"""What `status.to_dict()` gives an application to show its customers."""

import json
from dataclasses import dataclass
from math import inf
from typing import Annotated

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel, SecretStr

import sagas
from sagas import Accepted, Again, Rejected, Saga
from sagas.runtime import registry
from tests.business.conftest import JOB, new_saga


class Quote(BaseModel):
    model_config = ConfigDict(frozen=True)
    price: int = 5
    margin: str = Field("private", exclude=True)


class Offer(BaseModel):
    margin: str = "public"


class SpecialOffer(Offer):
    supplier: str = Field("private", exclude=True)


@dataclass
class Line:
    price: int
    margin: Annotated[str, Field(exclude=True)]


class Order(BaseModel):
    key: str
    card: SecretStr = SecretStr("tok_secret")
    risk: str = Field("private", exclude=True)
    quotes: list[Quote] = [Quote()]


SHOWN = {"price": 5}


def test_infinity_is_text(sandbox):
    saga = new_saga()

    @saga.step
    def measure() -> list[float]:
        return [inf, -inf, 1.5]

    saga.step(name="judge")(lambda: Rejected("too far", data={"by": inf}))
    found = sandbox.run(saga, JOB).to_dict()
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert found["results"]["measure"] == ["Infinity", "-Infinity", 1.5]
    assert found["failure"]["data"] == {"by": "Infinity"}


def test_each_item_has_the_data_of_its_acceptance(sandbox):
    saga = new_saga()

    @saga.step(each={"item": "items"})
    def charge(item: int) -> Accepted | None:
        return Accepted(within=60, data={"id": item, "pin": SecretStr("1234")}) if item else None

    run = saga.start(JOB | {"items": [0, 7]})
    sandbox.advance(0)
    items = run.status().to_dict()["steps"]["charge"]["items"]
    assert [(each["name"], each["state"], each["data"]) for each in items] == [
        ("charge[0]", "done", None),
        ("charge[1]", "accepted", {"id": 7, "pin": "**********"}),
    ]


@pytest.mark.parametrize(
    ("kind", "value", "shown"),
    [
        (Quote, Quote(), SHOWN),
        (dict[int, Quote], {1: Quote()}, {"1": SHOWN}),
        (dict[Quote, int], {Quote(): 1}, [[SHOWN, 1]]),
        (frozenset[Quote], frozenset([Quote()]), [SHOWN]),
        (RootModel[list[Quote]], RootModel[list[Quote]]([Quote()]), [SHOWN]),
        (list[Quote | Offer], [Quote(), Offer()], [SHOWN, {"margin": "public"}]),
        (Offer, SpecialOffer(), {"margin": "public"}),
        (Line, Line(5, "private"), SHOWN),
    ],
)
def test_an_excluded_field_is_left_out(sandbox, kind, value, shown):
    def quote():
        return value

    saga, quote.__annotations__["return"] = Saga("quoted", input=Order, key="key"), kind
    saga.step(quote)
    status = sandbox.run(saga, JOB)
    found = status.to_dict()
    assert found["input"] == {"key": "k", "card": "**********", "quotes": [SHOWN]}
    assert found["output"] == found["results"]["quote"] == shown
    assert (status.input.risk, status.output) == ("private", value)


def test_also_from_items_fallbacks_and_children(sandbox):
    child, saga = new_saga("child"), new_saga()

    @child.step(each={"item": "items"})
    def quote(item: int) -> Quote:
        return Quote() if item else Rejected()

    @quote.fallback
    def offer() -> SpecialOffer:
        return SpecialOffer()

    saga.add(child)
    found = sandbox.run(saga, JOB | {"items": [0, 1]}).to_dict()
    assert found["results"] == {"child": {"quote": [{"margin": "public"}, SHOWN]}}


def test_and_from_data_but_not_from_a_carry(sandbox, calls):
    saga = new_saga()

    @saga.step(rounds=2)
    def charge(ctx: sagas.Context) -> Accepted | None:
        calls.append(ctx.carry)
        if ctx.round == 1:
            raise Again(0, carry=Quote())
        return Accepted(within=60, data=[Quote()])

    run = saga.start(JOB)
    sandbox.advance(1)
    assert run.status().to_dict()["steps"]["charge"]["data"] == [SHOWN]
    assert calls == [None, SHOWN | {"margin": "private"}]
    sagas.reply(run.status().steps["charge"].idempotency_key, Rejected("no", data=Quote()))
    assert run.wait().to_dict()["failure"]["data"] == SHOWN


def test_a_value_that_no_longer_fits_does_not_give_its_excluded_fields_away(sandbox):
    class Stricter(Order):
        region: str

    class Priced(Quote):
        currency: str

    def define(input, result):
        def quote():
            return Quote()

        registry.sagas.pop("quoted", None)
        saga, quote.__annotations__["return"] = Saga("quoted", input=input, key="key"), result
        saga.step(quote)
        return saga

    run = sandbox.run(define(Order, Quote), JOB)
    define(Stricter, Priced)
    found = sagas.get(run.id).status().to_dict()
    assert (found["input"], found["output"], found["state"]) == (None, None, "completed")
