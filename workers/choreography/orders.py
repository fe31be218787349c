from workers.choreography.events import OrderFulfilled, ShipmentCreated, order


@order.subscribe(ShipmentCreated, idempotent=True)
def fulfil() -> OrderFulfilled:
    return OrderFulfilled()
