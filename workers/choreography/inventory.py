from sagas import Context
from workers import inventory
from workers.choreography.events import InventoryReserved, OrderCreated, order
from workers.providers import Busy, Declined


@order.subscribe(
    OrderCreated, queue="inventory", timeout=30, idempotent=True, rejects=Declined, try_again=Busy
)
def reserve(ctx: Context, order_id: str, items: list[str]) -> InventoryReserved:
    return InventoryReserved(reservation=inventory.reserve(ctx, order_id, items))


@reserve.compensate(timeout=30, idempotent=True, rejects=Declined, try_again=Busy)
def release(ctx: Context, order_id: str, result: InventoryReserved) -> None:
    inventory.release(ctx, order_id, result.reservation)
