"""The order saga."""

from pydantic import BaseModel, Field, SecretStr

from sagas import Saga
from workers import inventory, notification, payment, shipping


class Order(BaseModel):
    order_id: str
    items: list[str] = Field(min_length=1)
    cents: int = Field(gt=0)
    card: SecretStr
    address: str
    email: str


order = Saga("order", input=Order, key="order_id")
order.add(inventory.reserve)
order.add(payment.charge)
order.add(shipping.create_shipment)
order.add(notification.send_confirmation)
order.on("manual_intervention", queue="notifications")(notification.page_on_call)
