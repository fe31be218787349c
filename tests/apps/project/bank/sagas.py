"""Nothing imports this module for the worker: it is discovered."""

from sagas import Context, Saga
from tests.apps.client import call
from tests.apps.orders import USUAL, Order
from tests.apps.project.bank.models import Entry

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
