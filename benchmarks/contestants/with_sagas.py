import asyncio
from concurrent.futures import ThreadPoolExecutor

import psycopg
from sqlalchemy import text

from benchmarks.contestants import (
    call_each,
    call_steadily,
    celery_workers,
    given,
    measure,
    option,
    wait_until,
)
from benchmarks.contestants.saga_app import order
from sagas.runtime import registry

APP = "benchmarks.contestants.saga_app"
OPEN = text(
    "SELECT 1 FROM sagas_runs WHERE state IN ('started', 'pending', 'compensating') LIMIT 1"
)
FIELDS = {"text": "x" * option("bytes", 0), "items": list(range(option("items", 0)))}
PER_CALL = 640
engine = registry.current()


def sql(statement):
    return engine.database.execute(text(statement), {})


def slow_sql(statement):
    """The engine would give up on it, as on a connection that has gone silent."""
    with psycopg.connect(given.database, autocommit=True) as connection:
        connection.execute(statement)


def start_all(keys):
    if option("many"):
        for first in range(0, len(keys), PER_CALL):
            order.start_many({"key": key, **FIELDS} for key in keys[first : first + PER_CALL])
    elif option("threads"):
        with ThreadPoolExecutor(given.threads) as pool:
            shares = (keys[first :: given.threads] for first in range(given.threads))
            list(pool.map(start_each, shares))
    elif option("callers"):
        asyncio.run(call_each(lambda key: order.start_async({"key": key, **FIELDS}), keys))
    else:
        start_each(keys)


def start_each(keys):
    for key in keys:
        order.start({"key": key, **FIELDS})


def wait_for_all():
    wait_until(lambda: not engine.database.execute(OPEN, {}))
    assert not sql("SELECT 1 FROM sagas_runs WHERE state = 'manual_intervention' LIMIT 1")


def run_all(keys):
    start_all(keys)
    wait_for_all()


def run_one(key):
    assert order.start({"key": key, **FIELDS}).wait().state == "completed"


def run_steadily(keys):
    async def run_one(key):
        run = await order.start_async({"key": key, **FIELDS})
        assert (await run.wait_async()).state == "completed"

    return asyncio.run(call_steadily(run_one, keys))


def workers():
    return celery_workers(APP)


if __name__ == "__main__":
    engine.migrate()
    with workers():
        measure(run_all, run_one, run_steadily)
