"""The Celery app, for `sagas -A examples.stripe_checkout.app dev`, and the web app."""

import os

from celery import Celery
from flask import Flask, request
from flask.typing import ResponseReturnValue

import sagas
from examples.stripe_checkout import webhook
from examples.stripe_checkout.checkout import order

app = Celery("checkout")
sagas.install(app, embedded=os.environ.get("SHOP_DATA", ".sagas"))
web = Flask(__name__)
CUSTOMER = "cus_1"  # a real shop takes this from its session, and checks whose order it shows


@web.post("/orders")
def place_order() -> ResponseReturnValue:
    try:
        run = order.start({**request.form.to_dict(), "customer": CUSTOMER})
    except (sagas.InvalidInput, sagas.Conflict) as error:
        return {"error": str(error)}, 400
    return {"status_url": f"/orders/{run.id}"}, 202


@web.get("/orders/<uuid:run_id>")
def show_order(run_id: object) -> ResponseReturnValue:
    """The page polls this, and gives `client_secret` to Stripe.js, which shows the challenge."""
    try:
        status = sagas.get(str(run_id)).status()
    except sagas.NotFound:
        return {"error": "there is no such order"}, 404
    pay = status.steps["pay"]
    secret = pay.data["client_secret"].get_secret_value() if pay.state == "accepted" else None
    return {"state": status.state, "client_secret": secret}


@web.post("/stripe")
def hear_from_stripe() -> ResponseReturnValue:
    return "", webhook.receive(request.get_data(), request.headers.get("Stripe-Signature"))
