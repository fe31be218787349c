from pydantic import SecretStr

from sagas import Context, Done, NotDone, Retry
from workers import payment
from workers.choreography.events import (
    InventoryReserved,
    PaymentFailed,
    PaymentProcessed,
    order,
)
from workers.providers import Busy, Declined


@order.subscribe(
    InventoryReserved,
    failure=PaymentFailed,
    queue="payments",
    timeout=30,
    settle=60,
    retry=Retry(3),
    rejects=Declined,
    try_again=Busy,
)
def charge(ctx: Context, order_id: str, cents: int, card: SecretStr) -> PaymentProcessed:
    return PaymentProcessed(charge=payment.charge(ctx, order_id, cents, card))


@charge.reconcile
def find_charge(ctx: Context) -> Done[PaymentProcessed] | NotDone:
    found = payment.find_charge(ctx)
    return Done(PaymentProcessed(charge=found.value)) if isinstance(found, Done) else found


@charge.compensate(timeout=30, idempotent=True, rejects=Declined, try_again=Busy)
def refund(ctx: Context, order_id: str, result: PaymentProcessed) -> None:
    payment.refund(ctx, order_id, result.charge)
