"""The orchestrator or, with TEST_SUBSCRIBERS, some services of the flows."""

import json
import os

from celery import Celery

import sagas
from tests.apps.across import definitions, subscribers, tampering
from tests.apps.orders import Order

app = Celery("tests")
app.conf.update(json.loads(os.environ["TEST_CONFIG"]))
sagas.install(app, embedded=os.environ.get("TEST_EMBEDDED"))
tampering.install(os.environ["TMPDIR"])
defined = definitions.define()
for service in os.environ.get("TEST_SUBSCRIBERS", "").split():
    for name in ("checkout", "checkout_hasty"):
        getattr(subscribers, service)(defined[name])
if "TEST_OLDER" in os.environ:  # from before the saga had its charge
    older = sagas.Saga("remote", input=Order, key="order_id")

    @older.step(remote="stock.reserve", queue="inventory")
    def reserve(order_id: str) -> str: ...
