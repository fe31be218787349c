"""A value is the same in every handler, child, flow and service that gets it."""

import dataclasses
import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, NamedTuple
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PrivateAttr,
    RootModel,
    SecretBytes,
    SecretStr,
    create_model,
    field_validator,
    model_validator,
)

import sagas
from sagas import Conflict, Flow, Saga
from sagas.console.parsing import json_value
from sagas.definition.codec import Codec
from sagas.definition.inputs import InputModel, digests_of_json
from sagas.definition.secrets import MASK
from sagas.runtime import retention
from tests.definition.test_values import STORAGE, round_trip
from tests.support.cluster import ROOT

BERLIN = ZoneInfo("Europe/Berlin")
Cents = Annotated[int, Field(le=100), AfterValidator(lambda euros: euros * 100)]


class Ref(BaseModel):
    ref: str


class ByAnnotation(Ref):
    amount: Cents = Field(alias="Amount")


class ByField(Ref):
    amount: int = Field(alias="Amount")

    @field_validator("amount")
    @classmethod
    def in_cents(cls, euros):
        return euros * 100


class ByModel(Ref):
    amount: int = Field(alias="Amount")

    @model_validator(mode="after")
    def in_cents(self):
        self.amount *= 100
        return self


class ByHook(Ref):
    amount: int = Field(alias="Amount")

    def model_post_init(self, _):
        self.amount *= 100


class ByInit(Ref):
    amount: int

    def __init__(self, **data):
        super().__init__(ref=data["ref"], amount=100 * data.get("Amount", data.get("amount")))


CONVERTING = [ByAnnotation, ByField, ByModel, ByHook, ByInit]


def charging(name, model):
    saga = Saga(name, input=model, key="ref")

    @saga.step
    def charge(amount) -> int:
        return amount

    return saga


def charged_by_child(sandbox, parent_model, child_model, amount=5):
    parent = Saga("parent", input=parent_model, key="ref")
    parent.add(charging("child", child_model))
    status = sandbox.run(parent, {"ref": "a", "Amount": amount, "amount": amount})
    return status.failure.reason if status.failure else status.result("child")["charge"]


@pytest.mark.parametrize("inherits", [False, True])
@pytest.mark.parametrize("model", CONVERTING)
def test_a_child_does_not_run_its_parents_validators_again(sandbox, model, inherits):
    child = create_model("Child", __base__=model, note=(str, "")) if inherits else model
    assert charged_by_child(sandbox, model, child) == 500


@pytest.mark.parametrize("model", CONVERTING)
def test_a_child_runs_its_own_validators(sandbox, model):
    assert charged_by_child(sandbox, create_model("Euros", ref=str, amount=int), model) == 500


def test_a_child_adds_its_own_rule_to_a_shared_one(sandbox):
    child = create_model("Large", ref=str, amount=Annotated[Cents, Field(gt=1000)] | None)
    assert "amount" in charged_by_child(sandbox, ByAnnotation, child)
    sandbox.reset()
    assert charged_by_child(sandbox, ByAnnotation, child, 50) == 5000


def test_a_result_and_its_items_reach_a_child_as_they_are(sandbox):
    parent = Saga("parent", input=Ref, key="ref")

    @parent.step
    def refs() -> list[str]:
        return ["x", "y"]

    @parent.step
    def amounts() -> list[Cents]:
        return [5, 6]

    parent.add(charging("child", ByAnnotation), each={"ref": "refs", "amount": "amounts"})
    assert sandbox.run(parent, {"ref": "a"}).result("child") == [{"charge": 500}, {"charge": 600}]


def test_a_model_validator_that_would_change_a_value_again_is_named(sandbox):
    parent = Saga("parent", input=ByModel, key="ref")
    parent.step(name="other")(lambda: "b")
    parent.add(charging("child", ByModel), bind={"ref": "other"})
    assert "amount a second time" in sandbox.run(parent, {"ref": "a", "Amount": 5}).failure.reason


@pytest.mark.parametrize("model", CONVERTING)
def test_a_flow_starts_a_saga_with_the_values_of_its_event(sandbox, model):
    ends = [create_model(name, ref=str) for name in ("Ended", "Undone")]
    flow = Flow("flow", starts=model, key="ref", completes=ends[0], fails=ends[1])
    flow.starts(saga := charging("started", model), on=model)
    sandbox.run(flow, {"ref": "a", "Amount": 5})
    assert saga.get("a").status().result("charge") == 500


def test_a_model_that_a_handler_has_made_is_not_validated_again(sandbox):
    saga = Saga("saga", input=Ref, key="ref")

    @saga.step
    def quote() -> list[ByModel | None]:
        return [ByModel(ref="a", Amount=5), {"ref": "b", "Amount": 6}]

    assert [each.amount for each in sandbox.run(saga, {"ref": "a"}).result(quote)] == [500, 600]


class Changes(BaseModel):
    name: str | None = None
    phone: str | None = None
    at: datetime | None = None


def test_a_remote_step_gets_and_gives_values_as_they_are(sandbox):
    saga, seen = Saga("saga", input=create_model("Edit", ref=str, changes=Changes), key="ref"), []

    @saga.step(remote="crm.edit", queue="crm")
    def edit(changes: Changes) -> Cents: ...

    @sagas.participant("crm.edit")
    def apply(changes: Changes) -> Cents:
        seen.append(changes.model_dump(exclude_unset=True))
        return 5

    at = datetime(2027, 3, 27, 9, tzinfo=BERLIN)
    assert sandbox.run(saga, {"ref": "a", "changes": {"at": at}}).result(edit) == 500
    assert (seen, seen[0]["at"].tzinfo) == ([{"at": at}], BERLIN)


class Pair(NamedTuple):
    number: int
    day: date


@pytest.mark.parametrize(
    ("annotation", "items"),
    [
        (Sequence[Decimal], tuple(map(Decimal, range(20)))),
        (deque[int], deque([1, 2])),
        (tuple[str, date], ("2030-01-01", date(2030, 1, 1))),
        (Pair, Pair(1, date(2030, 1, 1))),
        (RootModel[list[int]], [1, 2]),
        (frozenset[int], frozenset([1])),
        (list[datetime], [datetime(2030, 1, 1, tzinfo=BERLIN)] * 20),
    ],
)
@pytest.mark.parametrize("source", ["given", "made"])
def test_each_takes_any_sequence(sandbox, annotation, items, source):
    saga = Saga("saga", input=create_model("In", ref=str, given=annotation), key="ref")

    @saga.step
    def made() -> annotation:
        return items

    saga.step(name="use", each={"item": source})(lambda item: repr(item))
    status = sandbox.run(saga, {"ref": "a", "given": items})
    assert status.result("use") == [repr(each) for each in items]


class Line(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    skus: list[str] = Field(default_factory=list)


class Basket(Ref):
    items: list[str] = Field(default_factory=list)
    extras: list[str] = Field(default_factory=lambda: ["wrap"])
    line: Line = Field(default_factory=Line)
    meta: dict[str, str] = Field(default_factory=lambda: {"trace": str(uuid4())})
    tags: set[str] = set()
    price: Decimal = Decimal(0)
    at: datetime | None = None


def basket(change=lambda _: None, **fields):
    change(value := Basket(ref="a", **fields))
    return value


NIGHT = datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN)


@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "different"),
    [
        (basket(), basket(), []),
        (basket(), basket(items=[]), []),
        (basket(lambda b: b.items.append("a")), basket(items=["a"]), []),
        (basket(price="1.5"), basket(price="1.50"), []),
        (basket(at=NIGHT), basket(at=NIGHT.astimezone(UTC)), []),
        (basket(at=NIGHT), basket(at=NIGHT.replace(fold=1)), ["at"]),
        (basket(), basket(lambda b: b.items.append("a")), ["items"]),
        (basket(lambda b: b.items.append("a")), basket(lambda b: b.items.append("b")), ["items"]),
        (basket(), basket(lambda b: b.extras.clear()), ["extras"]),
        (basket(), basket(lambda b: b.line.skus.append("a")), ["line"]),
        (basket(), basket(lambda b: b.meta.update(a="b")), ["meta"]),
        (basket(items=["a", "b"]), basket(items=["b", "a"]), ["items"]),
    ],
)
def test_inputs_are_compared_by_all_that_their_callers_put_in(first, second, different, pruned):
    model = InputModel("s", Basket, "ref")
    old, new = (model.accept(each, STORAGE) for each in (first, second))
    stored = model.digests(old.stored, old.generated, STORAGE.keyring) if pruned else old.stored
    assert model.differences(new, stored, old.generated, STORAGE.keyring) == different


@dataclasses.dataclass
class Fee:
    cents: int
    id: UUID = dataclasses.field(default_factory=uuid4)


class Invoice(Ref):
    currency: str = Field(default_factory=lambda: "EUR")
    token: UUID = Field(default_factory=uuid4)
    fees: list[Fee] = Field([], alias="Fees")
    at: time | None = None


ONE, TWO = str(UUID(int=1)), str(UUID(int=2))


@pytest.mark.parametrize("pruned", [False, "as values", "as JSON"])
@pytest.mark.parametrize(
    ("first", "second", "different"),
    [
        ({}, {}, []),
        ({}, {"currency": "EUR"}, []),
        ({"currency": "EUR"}, {}, []),
        ({}, {"currency": "USD"}, ["currency"]),
        ({"currency": "USD"}, {}, ["currency"]),
        ({}, {"token": ONE}, ["token"]),
        ({"token": ONE}, {}, ["token"]),
        ({"Fees": [{"cents": 1}]}, {"Fees": [{"cents": 1}]}, []),
        ({"Fees": [{"cents": 1}]}, {"Fees": [{"cents": 2}]}, ["fees"]),
        ({"Fees": [{"cents": 1}]}, {"Fees": [{"cents": 1, "id": ONE}]}, ["fees"]),
        ({"Fees": [{"cents": 1, "id": ONE}]}, {"Fees": [{"cents": 1, "id": TWO}]}, ["fees"]),
        ({"Fees": [Fee(1)]}, {"Fees": [Fee(1)]}, ["fees"]),
        ({"at": time(9, tzinfo=UTC)}, {"at": "09:00Z"}, []),
        ({"at": time(9, tzinfo=UTC)}, {"at": time(9)}, ["at"]),
    ],
)
def test_only_what_was_generated_for_both_is_ignored(first, second, different, pruned):
    model = InputModel("s", Invoice, "ref")
    old, new = (model.accept({"ref": "a", **each}, STORAGE) for each in (first, second))
    stored = {
        False: old.stored,
        "as values": model.digests(old.stored, old.generated, STORAGE.keyring),
        "as JSON": digests_of_json(old.stored, old.generated),
    }[pruned]
    assert model.differences(new, stored, old.generated, STORAGE.keyring) == different


@pytest.mark.parametrize(
    ("given", "different"), [({}, []), ({"tip": 0}, []), ({"tip": 1}, ["tip"])]
)
def test_a_field_added_since_pruning_counts_if_it_is_set(given, different):
    before = InputModel("s", Ref, "ref")
    after = InputModel("s", create_model("Tipped", ref=str, tip=(int, 0)), "ref")
    left = before.digests(before.accept({"ref": "a"}, STORAGE).stored, [], STORAGE.keyring)
    new = after.accept({"ref": "a", **given}, STORAGE)
    assert after.differences(new, left, [], STORAGE.keyring) == different


def test_a_time_keeps_its_zone():
    (back,), _ = round_trip(list[time | None], [time(9, tzinfo=BERLIN)])
    assert (back.hour, back.tzinfo) == (9, BERLIN)


@pytest.mark.parametrize("show", [str, repr, ascii, json.dumps, lambda s: repr(json.dumps([s]))])
@pytest.mark.parametrize("secret", ["hunter\\2", "hun'te\"r", "hunter's", "hunt\u00e9r\n"])
@pytest.mark.parametrize("kind", [SecretStr, SecretBytes])
def test_an_escaped_secret_is_masked(sandbox, kind, secret, show):
    saga = Saga("saga", input=create_model("Login", ref=str, word=kind), key="ref")

    @saga.step
    def log_in(word):
        plain = word.get_secret_value()
        raise sagas.Rejected(f"{plain!r} {show(secret)}")

    reason = sandbox.run(saga, {"ref": "a", "word": secret}).failure.reason
    assert (reason.count(MASK), "hun" in reason) == (2, False)


def from_json_text(annotation, text):
    return Codec(annotation, "it").validate(json_value(text, "it"), STORAGE, as_json=True)


@pytest.mark.parametrize("number", ["1.123456789012345678", "10.10", "12345678901234567.89"])
def test_a_json_number_is_exact_as_a_decimal_and_a_float_elsewhere(number):
    amounts = (list[Decimal | None], Field(alias="Amounts"))
    model = create_model("Prices", amounts=amounts, rate=float, other=Any)
    text = f'{{"Amounts": [{number}], "rate": {number}, "other": {number}}}'
    (prices,) = from_json_text(list[model], f"[{text}]")
    assert str(prices.amounts[0]) == number
    assert [(type(each), each) for each in (prices.rate, prices.other)] == [
        (float, float(number))
    ] * 2


def test_a_decimal_that_would_still_be_rounded_is_refused():
    with pytest.raises(sagas.InvalidInput, match="put it in quotes"):
        from_json_text(str | Decimal, "1.123456789012345678")


def test_a_private_attribute_that_would_be_lost_is_named():
    class Signed(Ref):
        _token: str = PrivateAttr("")

        @model_validator(mode="after")
        def sign(self):
            self._token = "hunter2"
            return self

    with pytest.raises(sagas.InvalidInput, match=r"Signed\._token would be lost") as caught:
        round_trip(list[Signed], [Signed(ref="a")])
    assert "hunter2" not in str(caught.value)


def test_what_pruning_leaves_is_the_same_in_every_process():
    script = (
        f"from {__name__} import *\n"
        "model = InputModel('s', Basket, 'ref')\n"
        "new = model.accept(basket(tags=set('abcdef')), STORAGE)\n"
        "left = json.loads(model.digests(new.stored, new.generated, STORAGE.keyring))\n"
        "print(left['$sagas.pruned'])"
    )
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(printed) == 1


def test_a_pruned_key_tells_a_repeat_from_another_order(make_cluster):
    cluster = make_cluster("sqlite", "folder")
    saga = Saga("baskets", input=Basket, key="ref")
    saga.step(name="ship")(lambda: None)
    run = saga.start(basket(price="1.5"))
    run.cancel()
    assert sum(retention.prune(cluster.engine, -1)) == 1
    assert saga.start(basket(price="1.50")) == run
    with pytest.raises(Conflict, match="items"):
        saga.start(basket(lambda b: b.items.append("a"), price="1.5"))


def test_a_long_delay_is_not_cut(sandbox):
    saga, at = Saga("saga", input=Ref, key="ref"), []

    @saga.step(retry=sagas.Retry(attempts=2, delay=timedelta(days=1)))
    def collect() -> None:
        at.append(sandbox.now)
        raise sagas.TryAgain

    sandbox.run(saga, {"ref": "a"})
    assert timedelta(hours=12) <= at[1] - at[0] <= timedelta(days=1)
    with pytest.raises(sagas.DefinitionError, match="longer than max_delay"):
        sagas.Retry(delay=timedelta(days=1), max_delay=300)
