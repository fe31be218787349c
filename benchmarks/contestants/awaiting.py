"""How late `wait_async` returns after a long run's end, and what the waiting asks of the database.

`runs` callers wait at once, each for a run of its own. Those then end one at a time.
"""

import asyncio
import json
import statistics
import time

from benchmarks.contestants import given, keys, postgres_seconds
from benchmarks.contestants.saga_app import order
from benchmarks.contestants.with_sagas import engine

SETTLING = 5  # seconds
QUIET = 6
TIMED = 50  # of the runs


def count_statements():
    statements, prepared = [], engine.store.database._prepared
    run = prepared.run
    prepared.run = lambda *arguments: statements.append(None) or run(*arguments)
    return statements


async def returned_at(run):
    await run.wait_async()
    return time.monotonic()


def end(run):
    run.cancel()
    return time.monotonic()


async def main():
    runs = order.start_many({"key": key} for key in keys(given.runs))
    waiters = [asyncio.create_task(returned_at(run)) for run in runs]
    await asyncio.sleep(SETTLING)
    statements, database, cpu = count_statements(), postgres_seconds(), time.process_time()
    await asyncio.sleep(QUIET)
    database = 1000 * (postgres_seconds() - database) / QUIET
    cpu = 1000 * (time.process_time() - cpu) / QUIET + database
    per_second, lags = len(statements) / QUIET, []
    for run, waiter in zip(runs[:TIMED], waiters, strict=False):
        await asyncio.sleep(0.037)  # out of step with any polling
        ended_at = await asyncio.to_thread(end, run)
        lags.append(1000 * (await waiter - ended_at))
    result = {"value": statistics.median(lags), "worst": max(lags), "statements": per_second}
    print(json.dumps(result | {"cpu": cpu, "database": database}))  # these two in ms a second


engine.migrate()
asyncio.run(main())
