"""Charges a saved card, then ships. If the warehouse refuses, the charge is refunded."""

import os
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any

import requests
import stripe
from pydantic import BaseModel, PositiveInt, SecretStr

import sagas
from sagas.contrib.http import HTTP
from sagas.contrib.stripe import STRIPE

FAKE = "http://127.0.0.1:12111"
TIMEOUT = timedelta(seconds=60)
CLIENT_TIMEOUT = 20  # shorter than the step's, also for the reconciler's two requests
TIME_TO_AUTHENTICATE = timedelta(minutes=15)

# HTTP knows nothing about keys. This warehouse says that it keeps them for a week.
WAREHOUSE = replace(HTTP, name="warehouse", idempotent=True, key_ttl=timedelta(days=7))


class Order(BaseModel):
    order_id: str
    customer: str
    payment_method: str
    cents: PositiveInt
    sku: str


order = sagas.Saga("checkout", input=Order, key="order_id")


@cache
def api() -> stripe.StripeClient:
    return stripe.StripeClient(
        os.environ.get("STRIPE_API_KEY", "sk_test_fake"),
        base_addresses={"api": os.environ.get("STRIPE_API_BASE", FAKE)},
        http_client=stripe.RequestsClient(timeout=CLIENT_TIMEOUT),
        max_network_retries=0,  # the saga resends, and counts each request
    )


def find_payment(customer: str, key: str) -> stripe.PaymentIntent | None:
    """From a list, which does not lag as a search does."""
    listed = api().v1.payment_intents.list({"customer": customer, "limit": 100})
    return next((each for each in listed.auto_paging_iter() if key_of(each) == key), None)


def key_of(intent: stripe.PaymentIntent) -> str | None:
    return getattr(intent.metadata, "saga_key", None)


# Without a `settle` of its own, the reconciler would get an hour more, for a search that lags.
@order.step(provider=STRIPE, timeout=TIMEOUT, settle=timedelta(minutes=2))
def pay(ctx: sagas.Context, customer: str, payment_method: str, cents: int) -> str | sagas.Accepted:
    intent = api().v1.payment_intents.create(
        {
            "amount": cents,
            "currency": "eur",
            "customer": customer,
            "payment_method": payment_method,
            "automatic_payment_methods": {"enabled": True, "allow_redirects": "never"},
            "confirm": True,
            "metadata": {"saga_key": ctx.idempotency_key},  # for the webhook and the reconciler
        },
        {"idempotency_key": ctx.idempotency_key},
    )
    if intent.status == "succeeded":
        return intent.id
    data = {"intent": intent.id, "client_secret": SecretStr(intent.client_secret or "")}
    return sagas.Accepted(within=TIME_TO_AUTHENTICATE, data=data)


@pay.void(idempotent=True, timeout=TIMEOUT)
def cancel_payment(data: dict[str, Any]) -> sagas.Rejected | None:
    """When the customer has walked away from the challenge, or the order is cancelled."""
    intent = api().v1.payment_intents.retrieve(data["intent"])
    if intent.status in ("succeeded", "processing"):
        return sagas.Rejected("the customer has paid")
    withdraw(intent)
    return None


@pay.reconcile
def look_up_payment(ctx: sagas.Context, customer: str) -> object:
    """Asked after a lost reply, and when it was too late to cancel and no webhook has come."""
    intent = find_payment(customer, ctx.idempotency_key)
    if intent is None:
        return sagas.NotDone()
    if intent.status == "succeeded":
        return sagas.Done(intent.id)
    age = (ctx.deadline - TIMEOUT).timestamp() - intent.created
    has_time = intent.status == "requires_action" and age < TIME_TO_AUTHENTICATE.total_seconds()
    if has_time or intent.status == "processing":
        return sagas.Unknown(f"the payment's status is {intent.status}")
    return withdraw(intent)


def withdraw(intent: stripe.PaymentIntent) -> sagas.Rejected:
    """A customer can still pay an intent that has failed, so only a cancelled one is refused."""
    if intent.status != "canceled":
        api().v1.payment_intents.cancel(intent.id)  # raises if it has just been paid
    error = intent.last_payment_error
    code = getattr(error, "decline_code", None) or getattr(error, "code", None)
    return sagas.Rejected(code or "abandoned", code=code)


@pay.compensate(provider=STRIPE, timeout=TIMEOUT)
def refund(ctx: sagas.Context, result: str) -> None:
    made = api().v1.refunds.create(
        {"payment_intent": result}, {"idempotency_key": ctx.idempotency_key}
    )
    if made.status in ("failed", "canceled"):
        raise sagas.Rejected(f"the refund's status is {made.status}")
    if made.status != "succeeded":  # a pending one may yet fail, so a person is asked
        raise sagas.Unknown(f"the refund's status is {made.status}")


@order.step(provider=WAREHOUSE, timeout=TIMEOUT, pivot=True)
def ship(ctx: sagas.Context, order_id: str, sku: str) -> None:
    requests.post(
        f"{os.environ.get('WAREHOUSE_URL', FAKE)}/shipments",
        data={"order_id": order_id, "sku": sku},
        headers={"Idempotency-Key": ctx.idempotency_key},
        timeout=CLIENT_TIMEOUT,
    ).raise_for_status()
