"""A saga of every shape, in the documented interface only, so that any release can run it.

Fixtures hold runs of these definitions. Add to them, but change nothing that a run has stored.
"""

import json
from datetime import timedelta
from decimal import Decimal
from uuid import UUID

from pydantic import AwareDatetime, BaseModel, SecretStr
from sqlalchemy import text

import sagas
from sagas import Accepted, Context, Done, NotDone, Saga
from tests.upgrade.provider import ENTER, Provider, call, entry
from tests.upgrade.values import LARGE, Details, Profile, Receipt, described

ONCE = {"settle": 0.2}
KEYED = ONCE | {"idempotent": True}


class Order(BaseModel):
    ref: str
    price: int = 499
    card: SecretStr = SecretStr("tok_4242")
    guests: list[str] = []
    car_class: str | None = None
    accounts: list[str] = []
    hurried: bool = False
    pause: int = 0


class Invoice(BaseModel):
    ref: str
    price: int


class Approval(BaseModel):
    by: str
    limit: Decimal
    code: SecretStr


class Placed(BaseModel):
    ref: str
    price: int = 499


class Picked(BaseModel):
    shelf: str


class Released(BaseModel):
    gate: int


class Declined(BaseModel):
    reason: str


class Delivered(BaseModel):
    pass


class Abandoned(BaseModel):
    pass


def undoable(saga, name, **options):
    """Adds an idempotent step with an idempotent compensation."""

    @saga.step(name=name, **KEYED, **options)
    def action(ctx: Context, ref: str) -> str | Accepted:
        return call(ctx, ref, name)

    @action.compensate(**KEYED)
    def undo(ctx: Context, ref: str, result: str) -> None:
        call(ctx, ref, f"undo_{name}", result)


def purchase():
    saga = Saga("purchase", input=Order, key="ref", publish=["ref", "charge"])
    undoable(saga, "reserve")

    @saga.step(**ONCE, queue="payments")
    def charge(ctx: Context, ref: str, card: SecretStr) -> str:
        return call(ctx, ref, "charge", card.get_secret_value(), keyed=False)

    @charge.reconcile
    def find_charge(ctx: Context, ref: str) -> Done[str] | NotDone:
        return Done(f"charge of {ref}") if Provider().has(ctx.idempotency_key) else NotDone()

    @charge.compensate(**KEYED)
    def refund(ctx: Context, ref: str, result: str) -> None:
        call(ctx, ref, "undo_charge", result)

    @saga.step(**ONCE)
    def label(ctx: Context, ref: str) -> str:
        return call(ctx, ref, "label", keyed=False)

    undoable(saga, "ship")

    @saga.step(**KEYED, pivot=True)
    def hand_over(ctx: Context, ref: str) -> str:
        return call(ctx, ref, "hand_over")

    @saga.step(**KEYED, best_effort=True)
    def survey(ctx: Context, ref: str) -> str:
        return call(ctx, ref, "survey")

    @saga.step(**KEYED)
    def close(ctx: Context, ref: str, ship: str, survey: str | None) -> str:
        return call(ctx, ref, "close", f"{ship}, {survey}")

    return saga


def watched():
    saga = Saga("watched", input=Order, key="ref", publish=["ref", "note"])

    @saga.step(atomic=True)
    def book(ctx: Context, ref: str) -> None:
        ctx.connection.execute(text(ENTER), entry(ctx, ref, "book"))

    @saga.step(**ONCE)
    def note(ctx: Context, ref: str) -> str:
        return call(ctx, ref, "note", keyed=False)

    @saga.on("completed")
    def thank(ctx: Context, ref: str, note: str) -> None:
        call(ctx, ref, "thank", note)

    @saga.on("failed")
    def apologise(ctx: Context, ref: str) -> None:
        call(ctx, ref, "apologise")

    @saga.on("manual_intervention")
    def alert(ctx: Context, ref: str) -> None:
        call(ctx, ref, "alert")

    return saga


def invoicing():
    saga = Saga("invoicing", input=Invoice, key="ref")
    undoable(saga, "draft")

    @saga.step(**ONCE)
    def post(ctx: Context, ref: str) -> str:
        return call(ctx, ref, "post", keyed=False)

    return saga


def journey(child):
    saga = Saga("journey", input=Order, key="ref")
    undoable(saga, "flight")

    @saga.step(**KEYED, needs=[], each={"guest": "guests"}, concurrency=2)
    def room(ctx: Context, ref: str, guest: str) -> str:
        return call(ctx, ref, f"room_{guest}")

    @room.compensate(**KEYED)
    def vacate(ctx: Context, ref: str, guest: str, result: str) -> None:
        call(ctx, ref, f"undo_room_{guest}", result)

    undoable(saga, "car", when=lambda car_class: car_class is not None)
    saga.add(child)

    @saga.step(**KEYED)
    def confirm(ctx: Context, ref: str, room: list[str], car: str | None, invoicing: dict) -> str:
        return call(ctx, ref, "confirm", ", ".join([*room, str(car), invoicing["draft"]]))

    return saga


def expense():
    saga = Saga("expense", input=Order, key="ref")
    undoable(saga, "hold")
    saga.signal("approval", Approval, timeout=timedelta(days=3))
    saga.signal("receipt", str, timeout=240, when=lambda hurried: hurried)

    @saga.step(**KEYED, delay=lambda pause: pause)
    def pay(ctx: Context, ref: str, approval: Approval) -> str:
        code = approval.code.get_secret_value()
        return call(ctx, ref, "pay", f"{approval.by} {approval.limit!r} {code}")

    return saga


def two_steps(name, locks=(), **limits):
    saga = Saga(name, input=Order, key="ref", locks=list(locks))
    undoable(saga, "debit")
    undoable(saga, "credit", **limits)
    return saga


def billed():
    saga = Saga("billed", input=Order, key="ref")

    @saga.step(**ONCE, remote="accounts.collect", queue="accounts")
    def collect(ref: str, card: SecretStr) -> str: ...

    @collect.compensate(**ONCE, remote="accounts.repay")
    def repay(ref: str, result: str) -> None: ...

    undoable(saga, "deliver")
    return saga


def fulfilment():
    flow = sagas.Flow("fulfilment", starts=Placed, key="ref", completes=Delivered, fails=Abandoned)

    @flow.subscribe(Placed, **KEYED, queue="stock")
    def pick(ctx: Context, ref: str) -> Picked:
        return Picked(shelf=call(ctx, ref, "pick"))

    @pick.compensate(**KEYED)
    def put_back(ctx: Context, ref: str, result: Picked) -> None:
        call(ctx, ref, "undo_pick", result.shelf)

    @flow.subscribe(Picked, **KEYED, failure=Declined)
    def pack(ctx: Context, ref: str, shelf: str) -> None:
        call(ctx, ref, "pack", shelf)

    @flow.subscribe(Released, **KEYED)
    def dispatch(ctx: Context, ref: str, gate: int) -> Delivered:
        call(ctx, ref, "dispatch", f"gate {gate}")
        return Delivered()

    @flow.subscribe(Declined, **KEYED)
    def explain(ctx: Context, ref: str, reason: str) -> None:
        call(ctx, ref, "explain", reason)

    return flow


def enrolment():
    saga = Saga("enrolment", input=Profile, key="ref")

    @saga.step(**KEYED)
    def quote(details: Details, amount: Decimal, at: AwareDatetime) -> Receipt:
        return Receipt(details=details, price=7, amount=amount, at=at, tags={"b", "a", "é"})

    @saga.step(**KEYED)
    def contract(ref: str) -> str:
        return LARGE if ref == "values-in-flight" else "short"

    @sagas.step(**KEYED)
    def look(
        ctx: Context,
        ref: str,
        details: Details,
        price: int,
        amount: Decimal,
        at: AwareDatetime,
        sizes: set[int],
        password: SecretStr,
        nickname: str,
        currency: str,
        token: UUID,
        notes: list[str],
        quote: Receipt,
        contract: str,
    ) -> str:
        given = [details, price, amount, at, sizes, password, nickname, currency, token, notes]
        return call(ctx, ref, ctx.step, json.dumps(described([*given, quote, contract])))

    # One on each side of the upgrade, and both must see the same.
    saga.add(look, name="look")
    saga.add(look, name="look_again")
    return saga


def define():
    child = invoicing()
    return {
        "purchase": purchase(),
        "watched": watched(),
        "invoicing": child,
        "journey": journey(child),
        "expense": expense(),
        "locking": two_steps("locking", locks=["account:{accounts}"]),
        "narrow": two_steps("narrow", max_in_flight=1),
        "metered": two_steps("metered", rate_limit="1/m"),
        "halted": two_steps("halted"),
        "billed": billed(),
        "fulfilment": fulfilment(),
        "enrolment": enrolment(),
    }
