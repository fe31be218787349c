"""Read by mypy and pyright, and never run. Only the lines marked as wrong are errors."""

from typing import Any, assert_type

from pydantic import BaseModel

import sagas


class Order(BaseModel):
    order_id: str
    guests: list[str]


class Payment(BaseModel):
    cents: int


order = sagas.Saga("order", input=Order, key="order_id")
child = sagas.Saga("child", input=Order, key="order_id")
untyped: sagas.Saga = child
approval = order.signal("approval", bool, timeout=60)
anything = order.signal("anything")
billing = order.add(child)


@order.step(settle=60)
def charge(ctx: sagas.Context) -> Payment | sagas.Accepted:
    return sagas.Accepted(within=60)


@charge.compensate(idempotent=True)
def refund(result: Payment) -> None: ...


@charge.reconcile
def find(ctx: sagas.Context) -> sagas.Done[Payment] | sagas.NotDone:
    return sagas.NotDone()


@order.step
async def count(order_id: str) -> int | sagas.Rejected:
    return 1


@order.step(when=lambda guests: bool(guests))
def greet() -> sagas.Done[str] | sagas.TryAgain:
    return sagas.Done("hello")


@order.step(each={"guest": "guests"}, concurrency=3)
def book(guest: str) -> Payment:
    return Payment(cents=1)


@order.step(rounds=4)
def collect(ctx: sagas.Context) -> Payment | sagas.Again | sagas.Finish[Payment]:
    return sagas.Again(after=60) if ctx.round < 3 else sagas.Finish(Payment(cents=1))


@collect.fallback(idempotent=True)
def by_invoice(failure: sagas.Failure) -> Payment:
    return Payment(cents=1)


@charge.void
def withdraw(ctx: sagas.Context) -> None: ...


@sagas.step
async def invite(guest: str) -> str | sagas.Accepted:
    return guest


invitations = order.add(invite, each={"guest": "guests"})


async def use(ctx: sagas.Context, given: Order, paid: Payment) -> None:
    run = order.start(given)
    order.start({"order_id": "o-1"})
    order.start(paid)  # wrong
    order.start_many([paid])  # wrong
    await order.start_async(paid)  # wrong
    status = run.send(approval, True)
    run.send("approval", True)
    run.send(anything, paid)
    run.send(approval, "yes")  # wrong
    assert_type(status.result(approval), bool)
    assert_type(status.result(charge), Payment)
    assert_type(status.result(collect), Payment)
    assert_type(status.result(by_invoice), Payment)
    assert_type([each.key for each in order.runs(state="pending")], list[str])
    assert_type(status.result(count), int)
    assert_type(status.result(greet), str)
    assert_type(status.result(book), list[Payment])
    assert_type(status.result(invitations), list[str])
    assert_type(status.result(billing), dict[str, Any])
    assert_type(book("ann"), Payment)
    assert_type(find(ctx), sagas.Done[Payment] | sagas.NotDone)
    refund(paid)
    refund(given)  # wrong
    sagas.step(timout=3)  # wrong
    charge.compensate(idempotent="yes")  # wrong
    collect.fallback(pivot=True)  # wrong
