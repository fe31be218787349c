"""The saga, flow or participants for one kind of work."""

import asyncio

from celery import Celery
from pydantic import BaseModel, create_model

import sagas
from benchmarks.contestants import IO_SECONDS, given, option, step

app = Celery("bench", broker=given.broker)
app.conf.update(saga_database_url=given.database, worker_send_task_events=option("events", False))
TOKEN = "benchmark" * 4
app.conf.update(saga_async_concurrency=option("coroutines", 1), saga_dashboard_token=TOKEN)
sagas.install(app)
# The peers' steps run at least once, which is what `idempotent` allows here.
OPTIONS = {"idempotent": option("idempotent", True)}
STEPS = option("steps", 4)


class Order(BaseModel):
    key: str
    account: int = 1
    text: str = ""
    items: list[int] = []


def act(key: str, text: str) -> str:
    step()
    return text


async def act_async(key: str, text: str) -> str:
    await asyncio.sleep(IO_SECONDS)
    return text


def refuse() -> None:
    raise sagas.Rejected


def as_flow():
    events = [Order, *(create_model(f"Event{number}") for number in range(STEPS))]
    flow = sagas.Flow(
        "order", starts=Order, key="key", completes=events[-1], fails=create_model("Failed")
    )

    def subscribe(number, emitted):
        @flow.subscribe(events[number], name=f"step{number}", **OPTIONS)
        def react() -> emitted:
            return emitted()

    for number in range(STEPS):
        subscribe(number, events[number + 1])
    return flow


def as_saga():
    locks = {"own_lock": ["order:{key}"], "one_lock": ["account:{account}"]}.get(given.work, [])
    more = {"locks": locks, "fair_by": option("fair_by"), "labels": option("labels", ())}
    saga = sagas.Saga("order", input=Order, key="key", **more)
    if given.work == "each":
        saga.step(name="item", each={"item": "items"}, **OPTIONS)(lambda key, item: item)
        return saga
    if given.work == "rounds":
        poll = saga.step(name="poll", rounds=STEPS, **OPTIONS)
        poll(lambda ctx: sagas.Again(carry=ctx.round) if ctx.round < STEPS else None)
        return saga
    for number in range(STEPS):
        options = {"name": f"step{number}", **OPTIONS}
        if given.work == "queues":
            options["queue"] = f"queue{number}"
        elif given.work == "remote":
            options |= {"queue": "service", "remote": "service.act"}
        elif given.work == "timer":
            options["delay"] = 86400
        unwinds = given.work == "unwinds"
        handler = act_async if option("coroutines") else act
        added = saga.step(**options)(refuse if unwinds and number == STEPS - 1 else handler)
        if unwinds:
            added.compensate(**OPTIONS)(act)
    return saga


if given.work == "remote":
    sagas.participant("service.act")(act)
order = as_flow() if given.work == "flow" else as_saga()
