"""Sagas that compete for one queue's workers. As a module for -A, it is their Celery app."""

import asyncio
import json
import os
import time
from contextvars import ContextVar

from celery import Celery, current_task, signals

import sagas
from sagas import Context, Retry, Saga
from sagas.runtime import registry
from tests.apps.client import call
from tests.apps.orders import KEYED, USUAL, Order
from tests.apps.shapes import saga, step

_order = ContextVar("order", default=None)
_in_flight = {"now": 0, "most": 0}


def concurrent():
    made = Saga("concurrent", input=Order, key="order_id")

    @made.step(**USUAL)
    async def meet(order_id: str, cents: int) -> list:
        """Waits until `cents` handlers have been running at once in this process."""
        inherited, loop = _order.get(), asyncio.get_running_loop()
        _order.set(order_id)
        _in_flight["now"] += 1
        _in_flight["most"] = max(_in_flight.values())
        await asyncio.sleep(0.01)
        while _in_flight["most"] < cents:
            await asyncio.sleep(0.01)
        _in_flight["now"] -= 1
        task = current_task._get_current_object() if current_task else None
        return [inherited, _order.get(), task and task.request.id, _in_flight["most"], id(loop)]

    return made


def hanging():
    made = Saga("hanging", input=Order, key="order_id")

    @made.step(timeout=1, retry=Retry(1))
    async def hang(ctx: Context, order_id: str) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            call("cancelled", ctx, order_id)

    return made


def exiting():
    made = Saga("exiting", input=Order, key="order_id")

    async def fail(order_id):
        raise RuntimeError(f"quotes {order_id}")

    @made.step(retry=Retry(1))
    async def leave(order_id: str) -> None:
        asyncio.create_task(fail(order_id))  # noqa: RUF006
        await asyncio.sleep(0.01)
        raise SystemExit

    return made


def quick():
    """Its first step makes no request, so many runs of it are claimed at once."""
    made = Saga("quick", input=Order, key="order_id")

    @made.step(**KEYED)
    def check(ctx: Context, order_id: str) -> None:
        if order_id == "poison":
            call("check", ctx, order_id, honours_key=True)

    return made


def mixed():
    """A sync step, and then an async one that waits for the provider."""
    made = saga("mixed", step("first"))

    @made.step(**USUAL)
    async def charge(ctx: Context, order_id: str) -> None:
        await asyncio.to_thread(call, "charge", ctx, order_id)

    made.add(step("last"))
    return made


def payroll():
    """Its items make a request, unless they are "quick"; one that is "bad" is rejected."""
    made = saga("payroll")

    @made.step(each={"account": "accounts"}, concurrency=50, **KEYED)
    def pay(ctx: Context, order_id: str, account: str) -> None:
        print(f"paying {order_id}")
        if account == "bad":
            raise sagas.Rejected
        if account != "quick":
            call("pay", ctx, order_id)

    return made


def timer():
    made = saga("timer")
    made.add(step("first"), delay=0.5)
    return made


def define():
    every = [
        saga("line", step("first"), step("last")),
        saga("other", step("only")),
        saga("apart", step("only", queue="payments")),
        saga("slowly", step("first", rate_limit="1/h")),
        saga("hourly", step("first", rate_limit="100/h")),
        saga("limited", step("first", max_in_flight=20)),
        saga("locked", step("first"), locks=["account:{order_id}"]),
        *(timer(), payroll()),
        *(concurrent(), hanging(), exiting(), mixed(), quick()),
    ]
    return {each.name: each for each in every}


if "TEST_CONFIG" in os.environ:
    app = Celery("tests")
    app.conf.update(json.loads(os.environ["TEST_CONFIG"]))
    sagas.install(app, embedded=os.environ.get("TEST_EMBEDDED"))
    registry.sagas.clear()
    for name in define().keys() & os.environ.get("TEST_WITHOUT", "").split():
        del registry.sagas[name]

    @app.task(name="tests.nap")
    def nap(seconds):
        time.sleep(seconds)
        return "rested"

    @signals.task_postrun.connect
    def tell(task_id, **_):
        print(f"postrun {task_id}")
