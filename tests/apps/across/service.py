"""The other services: a plain Celery app that is told of no saga database."""

import json
import os

from celery import Celery, signals
from pydantic import SecretStr
from sqlalchemy import create_engine, text

import sagas
from sagas import Accepted, Context, Done, NotDone
from sagas.runtime.remote import worklist
from tests.apps.across import tampering
from tests.apps.across.definitions import ShipmentCreated
from tests.apps.across.subscribers import receipt
from tests.apps.client import Busy, Declined, call
from tests.apps.orders import Receipt

app = Celery("service")
app.conf.update(json.loads(os.environ["TEST_SERVICE"]))
tampering.install(os.environ["TMPDIR"])
USUAL = {"rejects": Declined, "try_again": Busy}

if "TEST_QUICK" in os.environ:  # on however busy a machine, a handler is quick until this long
    worklist.ROUND_SECONDS = worklist.TURN = 1000
    worklist.TOO_LONG = float(os.environ["TEST_QUICK"])
if "TEST_RATE_LIMIT" in os.environ:
    app.conf.task_default_rate_limit = os.environ["TEST_RATE_LIMIT"]


@signals.task_prerun.connect
def note_attempt(task, task_id, **_):
    with open(os.path.join(os.environ["TMPDIR"], "attempts"), "a") as file:
        file.write(json.dumps([task.name, task_id, task.request.get("order")]) + "\n")


@sagas.participant("stock.reserve", **USUAL)
def reserve(ctx: Context, order_id: str) -> str:
    return call("reserve", ctx, order_id, honours_key=True)


@sagas.participant("stock.release", **USUAL)
async def release(ctx: Context, order_id: str, result: str) -> None:
    call("release", ctx, order_id, result, honours_key=True)


@sagas.participant("billing.charge", **USUAL)
def charge(ctx: Context, order_id: str, cents: int, card: SecretStr) -> Receipt:
    return receipt(call("charge", ctx, order_id, [cents, card.get_secret_value(), ctx.run_id]))


@sagas.participant("billing.accept")
def accept(ctx: Context, order_id: str) -> Accepted:
    call("charge", ctx, order_id)
    return Accepted(within=3600)


@sagas.participant("billing.greedy")
def greedy(ctx: Context, order_id: str, address: str) -> None:
    call("charge", ctx, order_id, address)


@sagas.participant("billing.find")
def find(ctx: Context, order_id: str) -> Done[Receipt] | NotDone:
    found = call("find_charge", ctx, order_id)
    return Done(receipt(found)) if found else NotDone()


@sagas.participant("billing.refund", **USUAL)
def refund(ctx: Context, order_id: str, result: Receipt) -> None:
    seen = [result.voucher.get_secret_value(), str(result.amount), ctx.action_key]
    call("refund", ctx, order_id, seen, honours_key=True)


@sagas.participant("parcels.ship", **USUAL)
def ship(ctx: Context, order_id: str, address: str) -> str:
    return call("ship", ctx, order_id, address, honours_key=True)


@sagas.participant("parcels.send", **USUAL)
def send(ctx: Context, order_id: str, address: str) -> ShipmentCreated:
    call("ship", ctx, order_id, address, honours_key=True)
    return ShipmentCreated()


@app.task
def on_webhook(key, outcome):
    said = sagas.Rejected("no") if outcome == "rejected" else Done(outcome)
    try:
        result = sagas.reply(key, said, saga="remote_later")
    except sagas.SagaError as error:
        result = type(error).__name__
    print(f"webhook {key} {result}")


if os.environ.get("TEST_BARRIER") == "django":
    import django
    from django.conf import settings
    from django.db import connection

    settings.configure(DATABASES={"default": json.loads(os.environ["TEST_BOOKS_DJANGO"])})
    django.setup()
    from sagas.contrib.django import Barrier

    barrier = Barrier()

    def book(ctx, order_id, cents):
        with connection.cursor() as cursor:
            cursor.execute("INSERT INTO entries VALUES (%s, %s)", [order_id, cents])

else:
    barrier = sagas.Barrier(create_engine(os.environ.get("TEST_BOOKS", "sqlite://")))

    def book(ctx, order_id, cents):
        values = {"order_id": order_id, "cents": cents}
        ctx.connection.execute(text("INSERT INTO entries VALUES (:order_id, :cents)"), values)


@sagas.participant("books.debit", barrier=barrier, **USUAL)
def debit(ctx: Context, order_id: str, cents: int) -> int:
    book(ctx, order_id, -cents)
    call("debit", ctx, order_id)
    return cents


@sagas.participant("books.credit", barrier=barrier, **USUAL)
def credit(ctx: Context, order_id: str, result: int) -> None:
    book(ctx, order_id, result)
    call("credit", ctx, order_id)
