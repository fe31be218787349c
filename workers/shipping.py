"""The carrier declines to cancel a parcel that has left, which parks the run before any refund."""

import sagas
from sagas import Context
from workers import providers
from workers.providers import Busy, Declined


@sagas.step(queue="shipping", timeout=30, idempotent=True, rejects=Declined, try_again=Busy)
def create_shipment(ctx: Context, order_id: str, address: str) -> str:
    return providers.request("ship", order_id, address, key=ctx.idempotency_key)


@create_shipment.compensate(timeout=30, idempotent=True, rejects=Declined, try_again=Busy)
def cancel_shipment(ctx: Context, order_id: str, result: str) -> None:
    providers.request("cancel_shipment", order_id, result, key=ctx.idempotency_key)
