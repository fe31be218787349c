"""The services' side. It defines no saga, so it opens no saga database.

A worker is one service by its queue: `celery -A workers.remote.service worker -Q payments`.
"""

from celery import Celery

import sagas
from workers import data_folder, inventory, notification, payment, shipping

app = Celery("service")
app.config_from_object("celeryconfig")
sagas.install(app, embedded=data_folder())  # only for the folder broker

sagas.participant("InventoryService.ReserveItems")(inventory.reserve)
sagas.participant("InventoryService.ReleaseItems")(inventory.release)
sagas.participant("PaymentService.Charge")(payment.charge)
sagas.participant("PaymentService.FindCharge")(payment.find_charge)
sagas.participant("PaymentService.Refund")(payment.refund)
sagas.participant("ShippingService.CreateShipment")(shipping.create_shipment)
sagas.participant("ShippingService.CancelShipment")(shipping.cancel_shipment)
sagas.participant("NotificationService.SendConfirmation")(notification.send_confirmation)
sagas.participant("NotificationService.SendCancellation")(notification.send_cancellation_notice)
