"""The kinds of step that the sagas are made of. Each has an effect of its own name."""

import asyncio

from pydantic import BaseModel
from sqlalchemy import text

import sagas
from sagas import Context, Done, NotDone, Retry
from tests.chaos.shop import SETTLE, TIMEOUT
from tests.chaos.shop.client import look_up, perform

USUAL = {"timeout": TIMEOUT, "settle": SETTLE, "retry": Retry(200, delay=0.1, max_delay=2)}
KEYED = USUAL | {"idempotent": True}
ATOMIC = USUAL | {"atomic": True}
_BOOK = text("INSERT INTO entries VALUES (:ref, :effect, extract(epoch FROM clock_timestamp()))")


class Order(BaseModel):
    ref: str
    option: bool = False
    account: int = 0
    items: list[int] = [0, 1, 2, 3]


def undoable(step, effect):
    @step.compensate(**KEYED)
    def undo(ctx: Context, ref: str) -> None:
        perform(ctx, ref, f"undo {effect}")

    return step


def keyed(effect, **options):
    @sagas.step(**{"name": effect} | KEYED | options)
    def action(ctx: Context, ref: str) -> None:
        perform(ctx, ref, effect)

    return action if options.get("pivot") else undoable(action, effect)


def unkeyed(effect, **options):
    """The provider ignores its key and its compensation's, so any repeat shows in the ledger."""

    def operation(declare, effect):
        @declare
        def action(ctx: Context, ref: str) -> None:
            perform(ctx, ref, effect, honours_key=False)

        @action.reconcile
        def find(ctx: Context, ref: str) -> Done[None] | NotDone:
            return look_up(ctx, ref, effect)

        return action

    step = operation(sagas.step(name=effect, queue="payments", **USUAL | options), effect)
    if not options.get("pivot"):
        operation(step.compensate(**USUAL), f"undo {effect}")
    return step


def atomic(effect):
    @sagas.step(name=effect, **ATOMIC)
    def action(ctx: Context, ref: str) -> None:
        ctx.connection.execute(_BOOK, {"ref": ref, "effect": effect})

    @action.compensate(**ATOMIC)
    def undo(ctx: Context, ref: str) -> None:
        ctx.connection.execute(_BOOK, {"ref": ref, "effect": f"undo {effect}"})

    return action


def asynchronous(effect, honours_key):
    @sagas.step(name=effect, queue="async", idempotent=honours_key, **USUAL)
    async def action(ctx: Context, ref: str) -> None:
        await asyncio.sleep(0.05)
        await asyncio.to_thread(perform, ctx, ref, effect, honours_key)

    @action.reconcile
    async def find(ctx: Context, ref: str) -> Done[None] | NotDone:
        return await asyncio.to_thread(look_up, ctx, ref, effect)

    return undoable(action, effect)


def saga_of(name, *steps, **options):
    saga = sagas.Saga(name, input=Order, key="ref", **options)
    for step in steps:
        saga.add(step)
    return saga
