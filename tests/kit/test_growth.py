"""Five times the run costs about five times the bytes to and from the store."""

import re

import pytest
from pydantic import BaseModel

import sagas
from sagas import Accepted, Context, Done, Flow, Rejected, Retry, Saga, TryAgain
from sagas.runtime import registry
from sagas.store.reads import Reads
from sagas.testing import later
from sagas.testing.memory import MemoryDatabase


class Job(BaseModel):
    key: str
    items: list[int] = []


class Ping(BaseModel):
    key: str


class Ended(BaseModel):
    pass


class Failed(BaseModel):
    pass


def job(size):
    return {"key": str(size), "items": list(range(size))}


def unwinds(sandbox, size):
    saga = Saga("unwinds", input=Job, key="key")
    one = saga.step(name="one", each={"item": "items"})(lambda item: item)
    one.compensate(lambda result: None)
    saga.step(name="end")(lambda: Rejected("undo it all"))
    assert sandbox.run(saga, job(size)).state == "failed"


def names_an_earlier_list(sandbox, size):
    saga = Saga("shares", input=Job, key="key")
    saga.step(name="price", each={"item": "items"})(lambda item: 1)
    saga.step(name="share", each={"item": "items"})(lambda item, price: len(price))
    assert sandbox.run(saga, job(size)).result("share") == [size] * size


def rounds(sandbox, size):
    saga = Saga("rounds", input=Job, key="key")

    @saga.step(rounds=size)
    def ask(ctx: Context) -> Accepted:
        later(1, lambda: sagas.reply(ctx.idempotency_key, sagas.Again(carry=1), id=ctx.round))
        return Accepted(60)

    assert sandbox.run(saga, job(size)).steps["ask"].round == size


def items_fall_back(sandbox, size):
    saga = Saga("falls", input=Job, key="key")
    one = saga.step(name="one", each={"item": "items"})(lambda item: Rejected())
    one.fallback(name="other")(lambda item: item).compensate(lambda result: None)
    saga.step(name="end")(lambda: Rejected("undo it all"))
    assert sandbox.run(saga, job(size)).state == "failed"


def retries(sandbox, size):
    saga = Saga("polls", input=Job, key="key")

    @saga.step(idempotent=True, retry=Retry(1000, delay=0.001, max_delay=0.001))
    def ask(ctx: Context) -> None:
        if ctx.attempt < size:
            raise TryAgain(after=0)

    assert sandbox.run(saga, job(size)).steps["ask"].attempts == size


def replies(sandbox, size):
    saga, keys = Saga("replied", input=Job, key="key"), []

    @saga.step(each={"item": "items"}, idempotent=True)
    def send(ctx: Context, item: int) -> int | Accepted:
        keys.append(ctx.idempotency_key)
        return Accepted(within=3600)

    run = saga.start(job(size))
    for _ in range(size):
        if not keys:
            sandbox.advance(0)
        sagas.reply(keys.pop(0), Done(1))
    assert run.wait(60).state == "completed"


def flow_events(sandbox, size):
    flow, heard = Flow("pinged", starts=Job, key="key", completes=Ended, fails=Failed), []

    @flow.subscribe(Ping)
    def pinged(key: str) -> None:
        heard.append(key)

    flow.emit(Job(key=str(size)))
    for number in range(size):
        flow.emit(Ping(key=str(size)), id=str(number))
        sandbox.advance(0)
    assert len(heard) == size


@pytest.mark.parametrize(
    "play", [unwinds, rounds, items_fall_back, names_an_earlier_list, retries, replies, flow_events]
)
def test_work_grows_no_faster_than_the_run(sandbox, monkeypatch, play):
    database, passed = registry.current().memory, []

    def counting(statement, values):
        rows = MemoryDatabase._execute(database, statement, values)
        # A short input is read with its run, and a long one only once.
        read = re.sub(r'"items":\[[0-9,]*\]', "", str(rows))
        passed.append(len(str(values)) + len(read))
        return rows

    monkeypatch.setattr(database, "execute", counting)
    costs = []
    for size in (70, 350):
        play(sandbox, size)
        costs.append(sum(passed))
        passed.clear()
    assert costs[1] < 8 * costs[0]  # a run's first commits are cheaper, while it fits in one row


def test_unwinding_reads_many_items_in_few_statements(sandbox, monkeypatch):
    saga = Saga("wide", input=Job, key="key")
    one = saga.step(name="one", each={"item": "items"}, concurrency=100)(lambda item: item)
    undone = []
    one.compensate(lambda result: undone.append(result))
    saga.step(name="end", delay=3600)(lambda: None)
    run = saga.start(job(150))
    sandbox.advance(1)
    reads, load = [], Reads._load_items
    monkeypatch.setattr(Reads, "_load_items", lambda *given: reads.append(1) or load(*given))
    run.cancel()  # which opens 100 compensations
    assert 0 < len(reads) < 30
    assert run.wait().state == "failed"
    assert sorted(undone) == list(range(150))
