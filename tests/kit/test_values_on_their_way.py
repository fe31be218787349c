"""A value is the same in every handler, child, flow and service that gets it."""

import os
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, NamedTuple
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    RootModel,
    create_model,
    field_validator,
    model_validator,
)

import sagas
from sagas import Conflict, Flow, Saga
from sagas.definition.inputs import InputModel
from sagas.runtime import retention
from tests.definition.test_values import STORAGE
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


def test_what_pruning_leaves_is_the_same_in_every_process():
    script = (
        f"from {__name__} import *\n"
        "model = InputModel('s', Basket, 'ref')\n"
        "new = model.accept(basket(tags=set('abcdef')), STORAGE)\n"
        "print(model.digests(new.stored, new.generated, STORAGE.keyring))"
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
