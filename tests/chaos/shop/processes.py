"""A saga of each shape that came after release 0.1.0."""

from sagas import Again, Context, Finish
from tests.chaos.shop.client import ask, perform
from tests.chaos.shop.shapes import payment
from tests.chaos.shop.steps import KEYED, keyed, saga_of, undoable, unkeyed


def voids():
    pay = payment()

    @pay.void(**KEYED)
    def withdraw(ctx: Context, ref: str) -> None:
        ask("void", ctx, ref, "pay", key=ctx.action_key)

    return saga_of("voids", keyed("reserve"), pay, keyed("ship"))


def rounds():
    saga = saga_of("rounds", keyed("reserve"))

    @saga.step(rounds=3, **KEYED)
    def collect(ctx: Context, ref: str) -> Again | None:
        if ctx.round < 3:
            ask("look_up", ctx, ref, "collect")
            return Again(after=0.2, carry=(ctx.carry or 0) + 1)
        return perform(ctx, ref, f"collect{ctx.carry}")

    undoable(collect, "collect2")
    saga.add(keyed("ship"))
    return saga


def fallbacks():
    first = unkeyed("first")

    @first.fallback(**KEYED)
    def second(ctx: Context, ref: str) -> None:
        perform(ctx, ref, "second")

    undoable(second, "second")
    return saga_of("fallbacks", keyed("reserve"), first, keyed("ship"))


def early_finish():
    saga = saga_of("early_finish", keyed("reserve"))

    @saga.step(**KEYED)
    def bill(ctx: Context, ref: str, option: bool) -> Finish[None] | None:
        perform(ctx, ref, "bill")
        return Finish(None) if option else None

    undoable(bill, "bill")
    saga.add(keyed("chase"))
    return saga


SAGAS = {build.__name__: build() for build in (voids, rounds, fallbacks, early_finish)}
