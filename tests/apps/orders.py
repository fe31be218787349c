"""Variations on the order saga. Each is reserve, charge, ship, confirm."""

import asyncio
import os
from decimal import Decimal

from pydantic import BaseModel, SecretStr
from sqlalchemy import text

import sagas
from sagas import Context, Done, NotDone, Retry, Saga
from tests.apps.client import Busy, Declined, call

USUAL = {"rejects": Declined, "try_again": Busy, "retry": Retry(3, delay=0.1), "settle": 0.3}
KEYED = USUAL | {"idempotent": True}


class Order(BaseModel):
    order_id: str
    cents: int = 499
    card: SecretStr = SecretStr("tok_4242secret")
    address: str = "12 Private Lane"


class Receipt(BaseModel):
    reference: str
    amount: Decimal
    voucher: SecretStr


def order_saga(name, *, reconciled=False, pivot=False, queues=False, **charge_options):
    saga = Saga(name, input=Order, key="order_id")

    def on(queue):
        return {"queue": queue} if queues else {}

    @saga.step(**KEYED, **on("inventory"))
    def reserve(ctx: Context, order_id: str) -> str:
        return call("reserve", ctx, order_id, honours_key=True)

    @reserve.compensate(**KEYED)
    def release(ctx: Context, order_id: str, result: str) -> None:
        call("release", ctx, order_id, result, honours_key=True)

    @saga.step(**USUAL | charge_options, **on("payments"))
    def charge(ctx: Context, order_id: str, card: SecretStr) -> str:
        keyed = charge_options.get("idempotent", False)
        return call("charge", ctx, order_id, card.get_secret_value(), honours_key=keyed)

    if reconciled:

        @charge.reconcile
        def find_charge(ctx: Context, order_id: str) -> Done[str] | NotDone:
            found = call("find_charge", ctx, order_id)
            return Done(found) if found else NotDone()

    @charge.compensate(**KEYED)
    def refund(ctx: Context, order_id: str, result: str) -> None:
        call("refund", ctx, order_id, [result, ctx.action_key], honours_key=True)

    @saga.step(**KEYED, **on("shipping"), pivot=pivot)
    def ship(ctx: Context, order_id: str, address: str) -> str:
        return call("ship", ctx, order_id, address, honours_key=True)

    @ship.compensate(**KEYED)
    def unship(ctx: Context, order_id: str) -> None:
        call("unship", ctx, order_id, honours_key=True)

    @saga.step(**KEYED, best_effort=True)
    def confirm(ctx: Context, order_id: str, charge: str) -> None:
        call("confirm", ctx, order_id, charge, honours_key=True)

    @saga.on("manual_intervention")
    def alert(ctx: Context, order_id: str) -> None:
        call("alert", ctx, f"alerts:{order_id}", honours_key=True)

    return saga


def asynchronous():
    saga = Saga("asynchronous", input=Order, key="order_id")

    @saga.step(**USUAL)
    async def charge(ctx: Context, order_id: str, cents: int) -> Receipt:
        loop = id(asyncio.get_running_loop())
        reference = await asyncio.to_thread(call, "charge", ctx, order_id, loop)
        return Receipt(reference=reference, amount=Decimal(cents) / 100, voucher="v-secret")

    @charge.compensate(**KEYED)
    async def refund(ctx: Context, order_id: str, result: Receipt) -> None:
        call("refund", ctx, order_id, result.voucher.get_secret_value())

    @saga.step(**USUAL)
    async def ship(ctx: Context, order_id: str) -> None:
        call("ship", ctx, order_id, id(asyncio.get_running_loop()))

    @saga.on("completed", retry=Retry(3, delay=0.1))
    async def thank(ctx: Context, order_id: str, charge: Receipt) -> None:
        call("thank", ctx, order_id, str(charge.amount))

    @saga.on("failed")
    def apologise(ctx: Context, order_id: str, charge: Receipt | None) -> None:
        call("apologise", ctx, order_id, charge and charge.reference)

    return saga


def atomic(name, timeout):
    saga = Saga(name, input=Order, key="order_id")
    insert = text("INSERT INTO entries VALUES (:order_id, :cents)")

    @saga.step(atomic=True, **USUAL | {"timeout": timeout})
    def debit(ctx: Context, order_id: str, cents: int) -> int:
        ctx.connection.execute(insert, {"order_id": order_id, "cents": -cents})
        if order_id == "commits":
            ctx.connection.commit()
        if order_id == "rolls-back":
            ctx.connection.rollback()
        call("debit", ctx, order_id)
        return cents

    @debit.compensate(atomic=True)
    def credit(ctx: Context, order_id: str, result: int) -> None:
        ctx.connection.execute(insert, {"order_id": order_id, "cents": result})

    @saga.step(**USUAL)
    def ship(ctx: Context, order_id: str) -> None:
        call("ship", ctx, order_id)

    return saga


def deployed(version):
    """Version 2 swaps two steps, retires one and adds one."""

    def step(name):
        @sagas.step(name=name, **KEYED)
        def action(ctx: Context, order_id: str) -> None:
            call(name, ctx, order_id, version, honours_key=True)

        @action.compensate(**KEYED)
        def undo(ctx: Context, order_id: str) -> None:
            call(f"undo_{name}", ctx, order_id, version, honours_key=True)

        return action

    saga = Saga("deployed", input=Order, key="order_id")
    for name in (
        ("reserve", "charge", "wrap", "ship")
        if version == 1
        else ("charge", "reserve", "screen", "ship")
    ):
        saga.add(step(name))
    if version == 2:
        saga.retire(step("wrap"))
    return saga


def unstorable():
    saga = Saga("unstorable", input=Order, key="order_id")

    @saga.step(**KEYED)
    def charge(ctx: Context, order_id: str) -> int:
        return call("charge", ctx, order_id)

    @saga.step(**KEYED)
    def ship(ctx: Context, order_id: str, charge: int) -> None:
        call("ship", ctx, order_id, charge)

    return saga


def unkeyed():
    """No step is idempotent, and the provider ignores keys."""
    saga = Saga("unkeyed", input=Order, key="order_id")

    def add(name):
        @saga.step(name=name, **USUAL)
        def action(ctx: Context, order_id: str) -> None:
            call(name, ctx, order_id)

    for name in ("reserve", "charge", "ship", "confirm"):
        add(name)
    return saga


def define_all():
    every = [
        order_saga("plain"),
        order_saga("queued", queues=True, reconciled=True),
        order_saga("reconciled", reconciled=True),
        order_saga("keyed", idempotent=True),
        order_saga("pivoted", pivot=True),
        order_saga("hasty", timeout=1),
        order_saga("hasty_once", timeout=1, reconciled=True, retry=Retry(1)),
        order_saga("forgetful", idempotent=True, timeout=2, key_ttl=3),
        order_saga("forgetful_reconciled", idempotent=True, timeout=2, key_ttl=3, reconciled=True),
        asynchronous(),
        atomic("atomic", timeout=60),
        atomic("atomic_hasty", timeout=1.5),
        deployed(int(os.environ.get("TEST_VERSION", 1))),
        unstorable(),
        unkeyed(),
    ]
    return {saga.name: saga for saga in every}
