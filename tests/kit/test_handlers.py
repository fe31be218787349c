"""Ordinary Python works as a handler, and all of its work happens within its attempt."""

from __future__ import annotations

import asyncio
import decimal
import threading
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import partial, wraps

import aiohttp
import httpx
import pytest
from psycopg_pool import AsyncConnectionPool
from pydantic import BaseModel

import sagas
from sagas import Done, NotDone, Rejected, Saga, TryAgain
from sagas.runtime import loops
from tests.support.provider import Provider


class Order(BaseModel):
    ref: str
    provider: str = "from the input"


class Receipt(BaseModel):
    text: str


def run(sandbox, *handlers, ref="a", **options):
    saga = Saga("order", input=Order, key="ref")
    for number, handler in enumerate(handlers):
        saga.step(name=f"s{number}", **options)(handler)
    return sandbox.run(saga, {"ref": ref})


def causes(status):
    return [each.cause for each in status.parked]


def traced(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def charge(ref: str, provider: str) -> Receipt:
    return Receipt(text=provider)


class Charger:
    async def __call__(self, ref: str, provider: str = "") -> Receipt:
        return Receipt(text="bank")


@pytest.mark.parametrize(
    "handler",
    [
        partial(charge, provider="bank"),
        partial(traced(charge), "a", provider="bank"),
        traced(partial(charge, provider="bank")),
        Charger(),
        partial(Charger(), provider=""),
    ],
)
def test_partials_and_callable_objects(sandbox, handler):
    assert run(sandbox, handler).result("s0") == Receipt(text="bank")


def test_a_partial_is_named_after_its_function():
    assert sagas.step(partial(charge, provider="bank")).name == "charge"


def test_a_postponed_annotation_may_name_a_local_type(sandbox):
    class Local(BaseModel):
        number: int

    def make() -> Local:
        return Local(number=1)

    assert run(sandbox, make).result("s0") == Local(number=1)


class Paid(Done[Receipt]):
    pass


@dataclass
class Declined(Rejected):
    code: int


class NoFunds(Rejected):
    reason = "no funds"


class Busy(TryAgain):
    after = timedelta(hours=1)


def test_subclasses_of_the_outcomes(sandbox):
    said = iter([Busy(), Paid(Receipt(text="paid"))])

    def pay() -> Paid | Declined | Busy:
        return next(said)

    began = sandbox.now
    assert run(sandbox, pay).result("s0") == Receipt(text="paid")
    assert sandbox.now - began >= timedelta(hours=1)
    assert run(sandbox, lambda: Declined(51), ref="b").failure.reason == "rejected"
    assert run(sandbox, lambda: NoFunds(), ref="c").failure.reason == "no funds"


def test_try_again_takes_a_retry_after_header(sandbox):
    said, began = [Done(), TryAgain(after=" 3600")], sandbox.now
    assert run(sandbox, lambda: said.pop()).state == "completed"
    assert sandbox.now - began >= timedelta(hours=1)


@pytest.mark.parametrize("after", ["soon", "-1", -1, [30]])
def test_any_other_after_is_named_with_its_line(sandbox, after):
    def busy():
        raise TryAgain(after=after)

    line = busy.__code__.co_firstlineno + 1
    assert f"test_handlers.py:{line}: TryAgain(after=)" in run(sandbox, busy).failure.reason


def refund_by_generator():
    yield


async def refund_by_async_generator():
    yield


def undone_by(sandbox, refund):
    saga = Saga("order", input=Order, key="ref")
    saga.step(name="charge")(lambda: None).compensate(refund)
    saga.step(name="ship")(lambda: Rejected())
    return sandbox.run(saga, {"ref": "a"})


@pytest.mark.parametrize(
    ("refund", "cause"),
    [
        (traced(refund_by_generator), "unbound"),
        (traced(refund_by_async_generator), "unbound"),
        (contextmanager(refund_by_generator), "unbound"),
        (lambda: refund_by_generator(), "unknown"),
        (lambda: TryAgain, "failed"),
    ],
)
def test_a_compensation_that_did_not_run_is_not_done(sandbox, refund, cause):
    assert causes(undone_by(sandbox, refund)) == [cause]


def test_a_coroutine_that_a_decorator_hands_back_is_awaited(sandbox):
    refunds = []

    async def refund():
        refunds.append(1)

    async def decorated():
        return refund()

    assert (undone_by(sandbox, decorated).state, refunds) == ("failed", [1])


@pytest.mark.parametrize("option", ["when", "delay"])
def test_a_condition_that_did_not_run_is_not_true(sandbox, option):
    async def is_eligible():
        return False

    status = run(sandbox, lambda: None, **{option: traced(is_eligible)})
    assert (causes(status), status.results) == (["unbound"], {})


def test_the_reason_gives_the_line_in_the_handler(sandbox):
    @traced
    async def broken():
        raise KeyError

    line = broken.__wrapped__.__code__.co_firstlineno + 2
    assert f"KeyError at test_handlers.py:{line}" in run(sandbox, broken).failure.reason


def test_context_variables_do_not_reach_the_next_handler(sandbox):
    tenant, digits = ContextVar("tenant", default="nobody"), decimal.getcontext().prec

    def first():
        tenant.set("acme")
        decimal.getcontext().prec = 2

    status = run(sandbox, first, lambda: [tenant.get(), decimal.getcontext().prec])
    assert status.result("s1") == ["nobody", digits]


async def turns_of_the_loop():
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.mark.parametrize("ending", [ConnectionError, Rejected, NotDone, None])
@pytest.mark.parametrize("how", ["gather", "task", "shield", "timer", "stubborn", "respawning"])
def test_nothing_that_a_handler_began_acts_after_its_report(sandbox, how, ending, monkeypatch):
    monkeypatch.setattr(loops, "CLEANUP_SECONDS", 0.001)
    charges, kept, woken = [], [], asyncio.Event()

    async def take_money():
        while how == "stubborn" and not woken.is_set():
            with suppress(asyncio.CancelledError):
                await woken.wait()
        try:
            await woken.wait()
        except asyncio.CancelledError:
            if how == "respawning" and len(kept) < 3:
                kept.append(asyncio.create_task(take_money()))
            raise
        charges.append(1)

    async def end():
        await turns_of_the_loop()
        if ending in (ConnectionError, Rejected):
            raise ending
        return ending and ending()

    async def leaves_work():
        if how == "timer":
            kept.append(asyncio.get_running_loop().call_later(3600, charges.append, 1))
        elif how == "gather" and ending in (ConnectionError, Rejected):
            await asyncio.gather(take_money(), end())
        else:
            begin = asyncio.shield if how == "shield" else asyncio.create_task
            kept.append(begin(take_money()))
        return await end()

    async def unrelated():
        woken.set()
        await turns_of_the_loop()

    status = run(sandbox, leaves_work)
    assert run(sandbox, unrelated, ref="b").state == "completed"
    assert charges == []
    if how == "timer":
        assert all(timer.cancelled() for timer in kept)
    else:  # the cancelled request may have landed, so a denial proves nothing
        assert causes(status) == (["unknown"] if ending else [])


def test_an_attempt_lasts_until_its_threads_have_returned(sandbox):
    charges, entered, cancelled = [], threading.Event(), threading.Event()

    def take_money():
        entered.set()
        cancelled.wait()
        threading.Event().wait(0.05)  # long enough to outlast a report that did not wait
        charges.append(1)

    async def in_thread():
        try:
            await asyncio.to_thread(take_money)
        finally:
            cancelled.set()

    async def check():
        await asyncio.to_thread(entered.wait)
        raise Rejected

    async def handler():
        await asyncio.gather(in_thread(), check())

    assert (causes(run(sandbox, handler)), charges) == (["unknown"], [1])


def test_clients_that_are_kept_between_steps_go_on_working(sandbox, postgres):
    provider, kept = Provider(), {}
    request = {"call": "a", "order": "a", "key": "a", "pid": 1, "attempt": 1, "data": None}
    request["honours_key"] = False

    async def serve(questions):
        while answer := await questions.get():
            answer.set_result("own")

    async def use():
        if not kept:
            kept.update(httpx=httpx.AsyncClient(trust_env=False), aiohttp=aiohttp.ClientSession())
            kept["pool"] = AsyncConnectionPool(postgres.url(), min_size=1, open=False)
            await kept["pool"].open()
            kept["own"] = asyncio.Queue()
            kept["task"] = asyncio.create_task(serve(kept["own"]), context=Context())
        await kept["httpx"].post(provider.url, json=request)
        await (await kept["aiohttp"].post(provider.url, json=request)).read()
        async with kept["pool"].connection() as connection:
            await connection.close()  # which one of the pool's own tasks must replace
        kept["own"].put_nowait(answer := asyncio.Future())
        return await asyncio.wait_for(answer, 60)

    async def close():
        kept["own"].put_nowait(None)
        await asyncio.gather(kept["httpx"].aclose(), kept["aiohttp"].close(), kept["pool"].close())
        raise Rejected

    status = run(sandbox, use, use, use, close)
    provider.close()
    assert (status.state, list(status.results.values())) == ("failed", ["own"] * 3)
