"""All that the services agree on."""

from celery import Celery
from pydantic import BaseModel

import sagas
from workers import data_folder
from workers.models import Order

app = Celery("shop")
app.config_from_object("celeryconfig")
sagas.install(app, embedded=data_folder())


class OrderCreated(Order):
    pass


class InventoryReserved(BaseModel):
    reservation: str


class PaymentProcessed(BaseModel):
    charge: str


class PaymentFailed(BaseModel):
    reason: str


class ShipmentCreated(BaseModel):
    shipment: str


class ShipmentFailed(BaseModel):
    reason: str


class OrderFulfilled(BaseModel):
    pass


class OrderFailed(BaseModel):
    reason: str


order = sagas.Flow(
    "order",
    starts=OrderCreated,
    key="order_id",
    completes=OrderFulfilled,
    fails=OrderFailed,
    publish=["order_id"],
)
