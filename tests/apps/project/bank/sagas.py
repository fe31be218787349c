"""Nothing imports this module for the worker: it is discovered."""

import asyncio

from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, transaction

from sagas import Context, Saga
from tests.apps.client import call
from tests.apps.orders import USUAL, Order
from tests.apps.project.bank.models import Entry
from tests.apps.scripted import scripted

book = Saga("book", input=Order, key="order_id")


@book.step(atomic=True, **USUAL)
def debit(ctx: Context, order_id: str, cents: int) -> int:
    Entry.objects.create(order_id=order_id, cents=-cents)
    call("debit", ctx, order_id)
    return cents


@debit.compensate(atomic=True, **USUAL)
async def credit(ctx: Context, order_id: str, result: int) -> None:
    await Entry.objects.acreate(order_id=order_id, cents=result)
    call("credit", ctx, order_id)


@book.step(**USUAL)
def ship(ctx: Context, order_id: str) -> None:
    call("ship", ctx, order_id, Entry.objects.filter(order_id=order_id).count())


@book.step(**USUAL)
async def count(order_id: str) -> int:
    return await Entry.objects.filter(order_id=order_id).acount()


audit = Saga("audit", input=Order, key="order_id", locks=["books"])
audit.add(count)


slow = Saga("slow", input=Order, key="order_id")


@slow.step(**USUAL)
async def query(ctx: Context, order_id: str) -> None:
    if order_id == "blocking":  # on the async ORM's thread
        await sync_to_async(call)("query", ctx, order_id)


def on_default(_, sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


def enter(using="default"):
    return Entry.objects.using(using).create(order_id="scripted", cents=1)


def read_in_a_transaction():
    with transaction.atomic(), transaction.atomic():
        return len(list(Entry.objects.iterator()))


def copy():
    with connection.cursor() as cursor, cursor.copy("COPY bank_entry FROM STDIN") as rows:
        rows.write_row((99, "copied", 1))


ACTIONS = {
    "enter": enter,
    "enter beside the runs": lambda: enter("runs"),
    "enter async": lambda: async_to_sync(Entry.objects.acreate)(order_id="async", cents=1),
    "enter in a thread": lambda: asyncio.run(asyncio.to_thread(enter, "runs")),
    "enter in a transaction": transaction.atomic(enter),
    "enter on commit": lambda: transaction.on_commit(enter, using="runs"),
    "read in a transaction": read_in_a_transaction,
    "copy": copy,
}
script = scripted("script", on_default, ACTIONS, atomic=True)
