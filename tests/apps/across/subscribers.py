"""One function for each service of the checkout flow."""

from pydantic import BaseModel, SecretStr

from sagas import Context, Done, NotDone, Saga
from tests.apps.across.definitions import (
    InventoryReserved,
    OrderCreated,
    OrderFailed,
    OrderFulfilled,
    ParcelSigned,
    PaymentFailed,
    PaymentProcessed,
    ShipmentCreated,
    ShipmentFailed,
)
from tests.apps.client import call
from tests.apps.orders import KEYED, USUAL, Receipt


def receipt(reference):
    return Receipt(reference=reference, amount="4.99", voucher="v-secret")


def inventory(flow):
    @flow.subscribe(OrderCreated, queue="inventory", **KEYED)
    def reserve(ctx: Context, order_id: str) -> InventoryReserved:
        return InventoryReserved(reservation=call("reserve", ctx, order_id, honours_key=True))

    @reserve.compensate(**KEYED)
    def release(ctx: Context, order_id: str, result: InventoryReserved) -> None:
        call("release", ctx, order_id, result.reservation, honours_key=True)


def payments(flow, name="charge"):
    @flow.subscribe(InventoryReserved, name=name, queue="payments", failure=PaymentFailed, **USUAL)
    def charge(ctx: Context, order_id: str, card: SecretStr, reservation: str) -> PaymentProcessed:
        seen = [card.get_secret_value(), reservation, ctx.run_id, *vars(ctx.event).values()]
        return PaymentProcessed(receipt=receipt(call("charge", ctx, order_id, seen)))

    @charge.reconcile
    def find_charge(ctx: Context, order_id: str) -> Done[PaymentProcessed] | NotDone:
        found = call("find_charge", ctx, order_id)
        return Done(PaymentProcessed(receipt=receipt(found))) if found else NotDone()

    @charge.compensate(**KEYED)
    def refund(ctx: Context, order_id: str, result: PaymentProcessed) -> None:
        call("refund", ctx, order_id, result.receipt.voucher.get_secret_value(), honours_key=True)


def payments_renamed(flow):
    payments(flow)
    flow.retire(flow.steps["charge"])
    payments(flow, "collect")


def shipping(flow):
    @flow.subscribe(PaymentProcessed, queue="shipping", failure=ShipmentFailed, **KEYED)
    def ship(ctx: Context, order_id: str, address: str) -> ShipmentCreated:
        call("ship", ctx, order_id, address, honours_key=True)
        return ShipmentCreated()


def shipping_remote(flow):
    @flow.subscribe(PaymentProcessed, remote="parcels.send", queue="shipping", idempotent=True)
    def ship(order_id: str, address: str) -> ShipmentCreated: ...


def shipping_retired(flow):
    shipping(flow)
    flow.retire(flow.steps["ship"])


def orders(flow):
    @flow.subscribe(ShipmentCreated, **KEYED)
    def fulfil() -> OrderFulfilled:
        return OrderFulfilled()

    @flow.subscribe(OrderFulfilled, queue="mail", **KEYED, best_effort=True)
    def confirm(ctx: Context, order_id: str) -> None:
        call("confirm", ctx, order_id, honours_key=True)

    @flow.subscribe(OrderFailed, **KEYED)
    def apologise(ctx: Context, order_id: str, reason: str) -> None:
        call("apologise", ctx, order_id, reason, honours_key=True)


def signatures(flow):
    @flow.subscribe(ParcelSigned, **USUAL)
    def fulfil(ctx: Context, order_id: str, by: str) -> OrderFulfilled:
        call("signed", ctx, order_id, by)
        return OrderFulfilled()


class Points(BaseModel):
    order_id: str
    receipt: Receipt
    bonus: int = 5


def loyalty(flow):
    saga = Saga(f"{flow.name}_loyalty", input=Points, key="order_id")

    @saga.step(**USUAL)
    def award(ctx: Context, order_id: str, receipt: Receipt, bonus: int) -> None:
        call("award", ctx, f"points:{order_id}", [receipt.reference, bonus])

    flow.starts(saga, on=PaymentProcessed)
