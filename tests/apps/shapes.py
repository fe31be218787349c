"""Sagas that are not straight lines. As a module for -A, it is their Celery app."""

import json
import os
from datetime import datetime

from celery import Celery
from pydantic import BaseModel, SecretStr

import sagas
from sagas import Context, Saga
from tests.apps.client import call
from tests.apps.orders import KEYED, USUAL


class Job(BaseModel):
    order_id: str
    accounts: list[str] = []
    guests: list[SecretStr] = []
    car: bool = False
    at: datetime | None = None


class Approval(BaseModel):
    by: str


def step(name, undone=True, **options):
    @sagas.step(name=name, **KEYED | options)
    def action(ctx: Context, order_id: str) -> str:
        return call(name, ctx, order_id, honours_key=options.get("idempotent", True))

    if undone:

        @action.compensate(**KEYED)
        def undo(ctx: Context, order_id: str, result: str) -> None:
            call(f"undo_{name}", ctx, order_id, result, honours_key=True)

    return action


def saga(name, *steps, **options):
    made = Saga(name, input=Job, key="order_id", **options)
    for each in steps:
        made.add(each)
    return made


def fanned():
    made = saga("fanned")

    @made.step(each={"guest": "guests"}, concurrency=3, **USUAL)
    def room(ctx: Context, order_id: str, guest: SecretStr) -> str:
        name = guest.get_secret_value()
        call("room", ctx, f"{order_id}:{name}")
        return name.upper()

    @room.compensate(**KEYED)
    def vacate(ctx: Context, order_id: str, guest: SecretStr, result: str) -> None:
        call("vacate", ctx, f"{order_id}:{guest.get_secret_value()}", result)

    @made.step(each={"name": "room"}, **USUAL)
    def badge(name: str) -> int:
        return len(name)

    made.add(step("car"), name="rent", when=lambda car: car)

    @made.step(**USUAL)
    def pay(
        ctx: Context, order_id: str, room: list[str], badge: list[int], rent: str | None
    ) -> None:
        call("pay", ctx, order_id, [room[:3], badge[:3], rent])

    return made


def define():
    timeouts = {"left": 300, "middle": 3, "right": 300}
    branches = [step(name, needs=["first"], timeout=each) for name, each in timeouts.items()]
    approved = saga("approved", step("first"))
    approved.signal("approval", Approval, timeout=3600)
    approved.add(step("last"), delay=lambda at: at)
    expiring = saga("expiring", step("first"))
    expiring.signal("approval", timeout=0.5)
    child = saga("child", step("inner"), step("innermost"))
    parent = saga("parent", step("first"))
    parent.add(child)
    parent.add(step("last"))
    locks = ["account:{accounts}"]
    every = [
        saga("parallel", step("first"), *branches, step("last")),
        fanned(),
        *(approved, expiring, child, parent),
        saga("locked", step("first"), step("last"), locks=locks),
        saga("locked_hasty", step("first", idempotent=False, timeout=1), locks=locks),
        saga("limited", step("first"), step("last", max_in_flight=2, timeout=30)),
        saga("metered", step("first", rate_limit="5/s", timeout=1)),
        saga("line", step("first"), step("last", timeout=1)),
    ]
    return {each.name: each for each in every}


if "TEST_CONFIG" in os.environ:
    app = Celery("tests")
    app.conf.update(json.loads(os.environ["TEST_CONFIG"]))
    sagas.install(app, embedded=os.environ.get("TEST_EMBEDDED"))
    define()
