"""A saga of each shape that release 0.1.0 has. `orders.py` says what each should do."""

from pydantic import BaseModel

import sagas
from sagas import Accepted, Context, Done, NotDone, Rejected
from tests.chaos.shop import DELAY, MAX_IN_FLIGHT, PER_SECOND
from tests.chaos.shop.client import SETTINGS, ask, look_up, perform
from tests.chaos.shop.steps import (
    ATOMIC,
    KEYED,
    USUAL,
    Order,
    asynchronous,
    atomic,
    keyed,
    saga_of,
    undoable,
    unkeyed,
)

WITHIN = 3


def straight():
    """Version 2 of the user's code renames one step and adds another."""
    if SETTINGS["version"] == 1:
        return saga_of("straight", keyed("reserve"), unkeyed("charge"), keyed("ship"))
    renamed = keyed("reserve", name="hold", was="reserve")
    return saga_of("straight", renamed, keyed("screen"), unkeyed("charge"), keyed("ship"))


def parallel():
    saga = saga_of("parallel", reserve := keyed("reserve"))
    saga.add(keyed("flight"), needs=[reserve])
    saga.add(unkeyed("hotel"), needs=[reserve])
    saga.add(keyed("ship"))
    return saga


def branches():
    saga = saga_of("branches", keyed("reserve"))
    saga.add(unkeyed("courier"), when=lambda option: option)
    saga.add(keyed("post"), when=lambda option: not option)
    saga.add(keyed("ship"))
    return saga


def fan_out():
    saga = saga_of("fan_out", keyed("reserve"))

    @saga.step(each={"item": "items"}, concurrency=3, **KEYED)
    def pick(ctx: Context, ref: str, item: int) -> None:
        perform(ctx, ref, f"pick{item}")

    @pick.compensate(**KEYED)
    def put_back(ctx: Context, ref: str, item: int) -> None:
        perform(ctx, ref, f"undo pick{item}")

    saga.add(keyed("ship"))
    return saga


def children():
    child = saga_of("child", keyed("pack"), unkeyed("label"))
    return saga_of("children", keyed("reserve"), child, keyed("ship"))


def locks():
    """Nothing in it can be disputed, since a parked run would keep its lock from the others."""

    @sagas.step(**ATOMIC)
    def check(option: bool) -> None:
        if option:
            raise Rejected("overdrawn")

    return saga_of("locks", keyed("debit"), keyed("credit"), check, locks=["account:{account}"])


def limits():
    quote = keyed("quote", rate_limit=f"{PER_SECOND}/s")
    return saga_of("limits", quote, unkeyed("book", max_in_flight=MAX_IN_FLIGHT))


def timers():
    saga = saga_of("timers", keyed("reserve"))
    saga.add(keyed("remind"), delay=DELAY)
    return saga


def signals():
    saga = saga_of("signals", keyed("reserve"))
    saga.signal("approve", bool)
    saga.add(keyed("ship"))
    return saga


def payment():
    @sagas.step(**KEYED)
    def pay(ctx: Context, ref: str) -> Accepted | None:
        is_paid = ask("request_payment", ctx, ref, "pay") == "done"
        return None if is_paid else Accepted(within=WITHIN)

    return undoable(pay, "pay")


def remote():
    saga = saga_of("remote")

    @saga.step(remote="stock.reserve", queue="service", **KEYED)
    def reserve(ref: str) -> None: ...

    @reserve.compensate(remote="stock.release", **KEYED)
    def release(ref: str) -> None: ...

    @saga.step(remote="billing.charge", queue="service", **USUAL)
    def charge(ref: str) -> None: ...

    @charge.reconcile(remote="billing.find")
    def find(ref: str) -> Done[None] | NotDone: ...

    @charge.compensate(remote="billing.refund", **KEYED)
    def refund(ref: str) -> None: ...

    saga.add(keyed("ship"))
    return saga


class Reserved(BaseModel):
    pass


class Charged(BaseModel):
    pass


class Failed(BaseModel):
    pass


def flows():
    flow = sagas.Flow("flows", starts=Order, key="ref", completes=Charged, fails=Failed)

    @flow.subscribe(Order, **KEYED)
    def reserve(ctx: Context, ref: str) -> Reserved:
        perform(ctx, ref, "reserve")
        return Reserved()

    @flow.subscribe(Reserved, **KEYED)
    def pack(ctx: Context, ref: str) -> None:
        perform(ctx, ref, "pack")

    @flow.subscribe(Reserved, queue="payments", **USUAL)
    def charge(ctx: Context, ref: str) -> Charged:
        perform(ctx, ref, "charge", honours_key=False)
        return Charged()

    @charge.reconcile
    def find(ctx: Context, ref: str) -> Done[Charged] | NotDone:
        return Done(Charged()) if isinstance(look_up(ctx, ref, "charge"), Done) else NotDone()

    for step, effect in ((reserve, "reserve"), (pack, "pack"), (charge, "charge")):
        undoable(step, effect)
    return flow


_SIMPLE = (
    saga_of("webhooks", keyed("reserve"), payment(), keyed("ship")),
    saga_of("pivots", keyed("reserve"), unkeyed("capture", pivot=True), keyed("ship")),
    saga_of("atomic", atomic("debit"), atomic("credit"), keyed("ship")),
    saga_of("async", asynchronous("reserve", True), asynchronous("charge", False)),
)
_BUILT = (straight, parallel, branches, fan_out, children, locks, limits, timers, signals)
SAGAS = {each.name: each for each in (*(build() for build in (*_BUILT, remote, flows)), *_SIMPLE)}
