"""A backlog, drained by so many worker processes: their statements and their waits for locks."""

import json
import time

import psycopg

from benchmarks.contestants import given, keys, postgres_seconds, wait_until
from benchmarks.contestants.saga_app import order
from benchmarks.contestants.with_sagas import OPEN, engine, slow_sql, sql, start_all, workers

STATEMENTS = """
    SELECT sum(calls) FROM pg_stat_statements
    WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
LOCKED = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"

engine.migrate()
slow_sql("CREATE EXTENSION pg_stat_statements")
with workers(), psycopg.connect(given.database, autocommit=True) as watcher:
    wait_until(lambda: sql("SELECT 1 FROM sagas_leases"))
    start_all(keys(20 * given.concurrency))  # so that the processes have their connections
    wait_until(lambda: not engine.database.execute(OPEN, {}))
    order.pause("step0")
    start_all(keys(given.runs))
    [[before]], cpu, began = sql(STATEMENTS), postgres_seconds(), time.monotonic()
    order.resume("step0")
    waiting = []
    while engine.database.execute(OPEN, {}):
        waiting += watcher.execute(LOCKED).fetchone()
        time.sleep(0.02)
    result = {
        "value": given.runs / (time.monotonic() - began),
        "database": 1000 * (postgres_seconds() - cpu) / given.runs,
        "statements": int(sql(STATEMENTS)[0][0] - before - 2 * len(waiting)) / given.runs,
        "waiting": sum(waiting) / len(waiting),
    }
print(json.dumps(result))
