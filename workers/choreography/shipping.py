from sagas import Context
from workers import shipping
from workers.choreography.events import PaymentProcessed, ShipmentCreated, ShipmentFailed, order
from workers.providers import Busy, Declined


@order.subscribe(
    PaymentProcessed,
    failure=ShipmentFailed,
    queue="shipping",
    timeout=30,
    idempotent=True,
    rejects=Declined,
    try_again=Busy,
)
def create_shipment(ctx: Context, order_id: str, address: str) -> ShipmentCreated:
    return ShipmentCreated(shipment=shipping.create_shipment(ctx, order_id, address))


@create_shipment.compensate(timeout=30, idempotent=True, rejects=Declined, try_again=Busy)
def cancel_shipment(ctx: Context, order_id: str, result: ShipmentCreated) -> None:
    shipping.cancel_shipment(ctx, order_id, result.shipment)
