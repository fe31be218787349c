"""A FastAPI shop. As a module for -A, it is also its workers' Celery app."""

import json
import os
from contextvars import ContextVar
from typing import Annotated

from celery import Celery, current_task, signals
from fastapi import Depends, FastAPI, HTTPException, Request
from pydantic import BaseModel
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import sagas

tenant = ContextVar("tenant", default=None)


class Order(BaseModel):
    order_id: str
    guests: list[int] = []


def add_tenant(headers, **_):
    headers["tenant"] = tenant.get()


def define():
    saga = sagas.Saga("seating", input=Order, key="order_id", locks=["order:{order_id}"])

    @saga.step(each={"guest": "guests"})
    def seat(guest: int) -> int:
        return guest

    saga.signal("approval", str)

    @saga.step
    def charge() -> int | sagas.Accepted:
        return sagas.Accepted(within=600)

    @saga.step
    def ship(approval: str, charge: int) -> str:
        return f"{approval} {charge} {current_task and current_task.request.get('tenant')}"

    return saga


def async_engine(url, driver, **options):
    return create_async_engine(make_url(url).set(drivername=f"postgresql+{driver}"), **options)


if "TEST_CONFIG" in os.environ:
    app = Celery("tests")
    app.conf.update(json.loads(os.environ["TEST_CONFIG"]))
    sagas.install(app)
    signals.before_task_publish.connect(add_tenant)
    checkout, api = define(), FastAPI()
    binds = {
        each: async_engine(app.conf.saga_database_url, each) for each in ("asyncpg", "psycopg")
    }

    async def open_session(request: Request):
        tenant.set(request.headers.get("x-tenant"))
        async with AsyncSession(binds[request.headers["x-driver"]]) as session:
            yield session

    Session = Annotated[AsyncSession, Depends(open_session)]

    @api.post("/orders")
    async def order(order: Order, session: Session):
        run = await checkout.start_async(order, connection=session)
        if run.created:
            await session.execute(text("INSERT INTO orders VALUES (:id)"), {"id": order.order_id})
        if order.order_id == "refused":
            raise HTTPException(409)
        await session.commit()
        return run.id

    @api.post("/orders/{order_id}/approval")
    async def approve(order_id: str, session: Session):
        run = await checkout.get_async(order_id)
        await run.send_async("approval", "approved", connection=session)
        await session.commit()

    @api.post("/payments/{key}")
    async def paid(key: str, session: Session):
        is_news = await sagas.reply_async(key, sagas.Done(499), connection=session)
        await session.commit()
        return is_news

    @api.get("/runs/{run_id}")
    async def outcome(run_id: str):
        status = await (await sagas.get_async(run_id)).wait_async(60)
        return status.results.get("ship")
