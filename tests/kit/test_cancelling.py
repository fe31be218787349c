"""Work that an async handler cancels or leaves is its own, and may have had an effect."""

import asyncio
import signal
import socket
import threading
from contextlib import closing, suppress

import aiohttp
import anyio
import httpx
import psycopg
import pytest
from celery.exceptions import SoftTimeLimitExceeded

from sagas import NotDone, Rejected, TryAgain
from sagas.definition.outcomes import Interrupted
from sagas.runtime import loops
from tests.kit.test_clients import PATIENT, Declined, Provider, with_aiohttp, with_async_httpx
from tests.kit.test_handlers import causes, run, turns_of_the_loop

every_client = pytest.mark.parametrize("client", [with_async_httpx, with_aiohttp])


@pytest.fixture
def psp(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with closing(Provider()) as provider:
        yield provider


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def by_task_group(work, begun):
    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(work())
            await begun()
            raise Declined


async def by_anyio_group(work, begun):
    async with anyio.create_task_group() as group:
        group.start_soon(work)
        await begun()
        group.cancel_scope.cancel()


async def by_cancel(work, begun, start=asyncio.create_task):
    task = start(work())
    await begun()
    task.cancel()


async def by_cancelling_a_bare_task(work, begun):
    await by_cancel(work, begun, asyncio.Task)


async def by_cancelling_a_gather(work, begun):
    async def gathering():
        await asyncio.gather(work(), asyncio.sleep(0))

    await by_cancel(gathering, begun)


async def expiring(begun, expire):
    await begun()
    expire()


async def by_timeout(work, begun):
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as limit:
            timer = asyncio.create_task(expiring(begun, lambda: limit.reschedule(0)))
            await work()
    await timer


async def by_move_on_after(work, begun):
    with anyio.move_on_after(None) as limit:
        timer = asyncio.create_task(expiring(begun, lambda: setattr(limit, "deadline", 0)))
        await work()
    await timer


every_way = pytest.mark.parametrize(
    "cancel",
    [
        *(by_task_group, by_anyio_group, by_cancel, by_cancelling_a_bare_task),
        *(by_cancelling_a_gather, by_timeout, by_move_on_after),
    ],
)


@every_way
@every_client
def test_a_denial_after_a_cancelled_request_is_unknown(sandbox, psp, cancel, client):
    psp.script = ["hang"]

    async def charge():
        await cancel(lambda: client(psp.url, PATIENT), lambda: until(lambda: psp.charges))
        await turns_of_the_loop()
        raise TryAgain

    status = run(sandbox, charge)
    assert (causes(status), psp.charges) == (["unknown"], 1)
    assert "TryAgain at test_cancelling.py" in status.failure.reason


@pytest.mark.parametrize(("said", "parked"), [(NotDone(), ["unknown"]), ("paid", [])])
def test_so_it_is_after_giving_up_on_a_future(sandbox, said, parked):
    async def charge():
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.Future(), 0.001)
        return said

    assert causes(run(sandbox, charge)) == parked


async def ticks():
    while True:
        await asyncio.sleep(3600)
        yield


@every_way
@pytest.mark.parametrize(
    "wait",
    [
        lambda: asyncio.sleep(3600),
        lambda: anyio.sleep(3600),
        lambda: asyncio.Event().wait(),
        lambda: anyio.Event().wait(),
        lambda: asyncio.Queue().get(),
        lambda: asyncio.Semaphore(0).acquire(),
        lambda: asyncio.wait_for(asyncio.Event().wait(), 3600),
        lambda: anext(ticks()),
    ],
)
def test_a_decline_after_a_cancelled_heartbeat_is_believed(sandbox, cancel, wait):
    async def heartbeat():
        await wait()

    async def charge():
        await cancel(heartbeat, turns_of_the_loop)
        await turns_of_the_loop()
        raise Rejected

    assert run(sandbox, charge).state == "failed"


@every_client
def test_a_connect_timeout_is_believed(sandbox, psp, client, monkeypatch):
    async def charge():
        monkeypatch.setattr(asyncio.get_running_loop(), "_sock_connect", lambda *_: None)
        if client is with_async_httpx:
            await client(psp.url, 0.01)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(connect=0.01)) as session:
            await session.post(psp.url)

    listed = (httpx.ConnectTimeout, aiohttp.ConnectionTimeoutError)
    assert run(sandbox, charge, rejects=listed).state == "failed"


@every_client
def test_so_is_a_denial_after_cancelling_a_name_lookup(sandbox, client, monkeypatch):
    asked, over = threading.Event(), threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: asked.set() or (over.wait() and []))

    async def charge():
        await by_timeout(lambda: client("http://localhost:1", PATIENT), lambda: until(asked.is_set))
        raise Rejected

    monkeypatch.setenv("no_proxy", "*")
    try:
        assert run(sandbox, charge).state == "failed"
    finally:
        over.set()


def test_a_clients_own_timeouts_are_judged_by_its_errors(sandbox, psp, postgres):
    psp.script = ["hang"]

    async def read():
        async with await psycopg.AsyncConnection.connect(postgres.url()) as connection:
            await connection.execute("select pg_sleep(0.25)")  # psycopg polls with timeouts
        try:
            await with_async_httpx(psp.url, 0.05)
        except httpx.ReadTimeout:
            return Rejected()

    assert run(sandbox, read).state == "failed"


def grouped(*errors, body=turns_of_the_loop):
    async def fail(error):
        raise error

    async def handler():
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(fail(error))
            await body()

    return handler


@pytest.mark.parametrize(
    ("errors", "reason"),
    [
        ([Rejected("no funds")], "no funds"),
        ([TryAgain(), ExceptionGroup("", [Declined()])], "Declined"),
        ([TryAgain(), TryAgain(after=5)], "out of attempts (TryAgain)"),
    ],
)
def test_a_group_of_denials_is_believed(sandbox, errors, reason):
    status = run(sandbox, grouped(*errors), rejects=Declined)
    assert (status.state, status.failure.reason) == ("failed", reason)


@pytest.mark.parametrize(
    ("handler", "named"),
    [
        (grouped(Rejected(), KeyError()), "KeyError"),
        (grouped(Rejected(), body=asyncio.Future), "Rejected"),
        (lambda: asyncio.run(grouped(Rejected())()), "Rejected"),
    ],
)
def test_any_other_group_is_unknown_and_names_its_error(sandbox, handler, named):
    status, line = run(sandbox, handler), grouped.__code__.co_firstlineno + 2
    assert causes(status) == ["unknown"]
    assert f"{named} at test_cancelling.py:{line}" in status.failure.reason


def test_one_handlers_end_does_not_touch_anothers_work():
    go, done, kept = threading.Event(), [], []

    async def patient():
        timer = asyncio.get_running_loop().call_later(3600, print)
        done.append(await asyncio.create_task(asyncio.to_thread(go.wait)))
        return timer.cancelled()

    async def hasty():
        kept.append(asyncio.create_task(asyncio.Event().wait()))
        await turns_of_the_loop()
        return "left"

    async def both():
        other = asyncio.create_task(loops.Scope().run(patient()))
        try:
            with pytest.raises(Interrupted) as caught:
                await loops.Scope().run(hasty())
            assert (caught.value.said, kept[0].cancelled(), other.done()) == ("left", True, False)
        finally:
            go.set()
        return await other

    assert (loops.thread_loop().run_until_complete(both()), done) == (False, [True])


def test_a_contained_handler_that_is_cancelled_ends_its_work_first():
    entered, go, done = threading.Event(), threading.Event(), []

    def take_money():
        entered.set()
        done.append(go.wait())

    async def cancelling():
        task = asyncio.create_task(loops.Scope().run(asyncio.to_thread(take_money)))
        await until(entered.is_set)
        for _ in range(3):
            task.cancel()
            await turns_of_the_loop()
        was_done = task.done()
        go.set()
        await asyncio.wait([task])
        return was_done, task.cancelled(), done

    assert loops.thread_loop().run_until_complete(cancelling()) == (False, True, [True])


def test_a_time_limit_that_interrupts_the_loop_leaves_nothing_on_it():
    loop, kept = loops.thread_loop(), []

    def strike(*_):
        raise SoftTimeLimitExceeded

    async def handler():
        kept.extend([asyncio.current_task(), asyncio.create_task(asyncio.Event().wait())])
        kept.append(
            threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
        )
        kept[-1].start()
        await asyncio.Event().wait()

    before = signal.signal(signal.SIGUSR1, strike)
    try:
        with pytest.raises(SoftTimeLimitExceeded):
            loops.finish(handler())
    finally:
        kept.pop().join()
        signal.signal(signal.SIGUSR1, before)
    assert all(task.cancelled() for task in kept)
    assert (loops.finish(asyncio.sleep(0, "next")), loops.thread_loop()) == ("next", loop)
