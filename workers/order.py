"""The order saga."""

from sagas import Saga
from workers import inventory, notification, payment, shipping
from workers.models import Order

order = Saga("order", input=Order, key="order_id")
order.add(inventory.reserve)
order.add(payment.charge)
order.add(shipping.create_shipment)
order.add(notification.send_confirmation)
order.on("manual_intervention", queue="notifications")(notification.page_on_call)
