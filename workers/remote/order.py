"""The order saga as stubs. Each signature is all that its service is sent."""

from celery import Celery
from pydantic import SecretStr

import sagas
from sagas import Done, NotDone, Retry, Saga
from workers import data_folder, notification
from workers.models import Order

app = Celery("orders")
app.config_from_object("celeryconfig")
sagas.install(app, embedded=data_folder())

order = Saga("order", input=Order, key="order_id", publish=["order_id"])
order.on("manual_intervention")(notification.page_on_call)


@order.step(remote="InventoryService.ReserveItems", queue="inventory", timeout=30, idempotent=True)
def reserve(order_id: str, items: list[str]) -> str: ...


@reserve.compensate(remote="InventoryService.ReleaseItems", timeout=30, idempotent=True)
def release(order_id: str, result: str) -> None: ...


# A service has no lease, so its death is noticed only at the timeout.
@order.step(remote="PaymentService.Charge", queue="payments", timeout=5, settle=60, retry=Retry(3))
def charge(order_id: str, cents: int, card: SecretStr) -> str: ...


@charge.reconcile(remote="PaymentService.FindCharge")
def find_charge() -> Done[str] | NotDone: ...


@charge.compensate(remote="PaymentService.Refund", timeout=30, idempotent=True)
def refund(order_id: str, result: str) -> None: ...


@order.step(remote="ShippingService.CreateShipment", queue="shipping", timeout=30, idempotent=True)
def create_shipment(order_id: str, address: str) -> str: ...


@create_shipment.compensate(remote="ShippingService.CancelShipment", timeout=30, idempotent=True)
def cancel_shipment(order_id: str, result: str) -> None: ...


@order.step(
    remote="NotificationService.SendConfirmation",
    queue="notifications",
    timeout=30,
    idempotent=True,
    best_effort=True,
)
def send_confirmation(order_id: str, email: str) -> None: ...


@send_confirmation.compensate(
    remote="NotificationService.SendCancellation", timeout=30, idempotent=True
)
def send_cancellation_notice(order_id: str, email: str) -> None: ...
