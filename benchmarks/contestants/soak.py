"""A steady rate of runs for some minutes, with retention on, to see whether anything drifts.

Options: `minutes`, `rate` in runs per second, and `held` for a transaction that keeps one snapshot
all the while, as a backup does.
"""

import json
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from benchmarks.contestants import (
    WARM_UP,
    celery_worker,
    cpu_seconds,
    given,
    keys,
    option,
    postgres_seconds,
)
from benchmarks.contestants.saga_app import app, order
from benchmarks.contestants.with_sagas import engine, run_all, slow_sql, wait_for_all

PERIODS = 10
SECONDS = 60 * option("minutes", 20) / PERIODS
RATE = option("rate", 300)
RETENTION = 20
TICK = 0.01
LATENCY = """
    SELECT count(*), percentile_cont(ARRAY[0.5, 0.99]) WITHIN GROUP (ORDER BY took)
    FROM (
        SELECT 1000 * (updated_at - created_at) AS took FROM sagas_runs
        WHERE updated_at BETWEEN %s AND %s AND state LIKE '%%completed'
    ) finished
"""
SIZES = """
    SELECT sum(pg_total_relation_size(oid)), pg_total_relation_size('sagas_work')
    FROM pg_class WHERE relkind = 'r' AND relname LIKE 'sagas%'
"""
BUFFERS = "SELECT blks_hit + blks_read FROM pg_stat_database WHERE datname = current_database()"
COLUMNS = (
    *("Runs/s", "Median ms", "p99 ms", "CPU ms", "Of it workers", "Of it PostgreSQL", "Buffers"),
    *("Tables MB", "Of it the queue", "Workers MB"),
)
app.conf.saga_retention = RETENTION


def usage(worker):
    """The CPU seconds and the resident megabytes of its processes."""
    seconds = megabytes = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = stat.read_text().rpartition(") ")[2].split()
            if int(fields[2]) == worker.pid:
                seconds += (int(fields[11]) + int(fields[12])) / 100
                megabytes += int(fields[21]) * 4096 / 1e6
    return seconds, megabytes


@contextmanager
def snapshot():
    with psycopg.connect(given.database) as connection:
        if option("held", True):
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            connection.execute("SELECT count(*) FROM sagas_runs")
        yield


def start_steadily(seconds):
    """A caller that has fallen behind catches up, so the rate that is offered does not drop."""
    began, started = time.monotonic(), 0
    while (passed := time.monotonic() - began) < seconds:
        if due := min(int(passed * RATE) - started, 500):
            order.start_many({"key": key} for key in keys(due))
            started += due
        time.sleep(TICK)
    return started


def period(worker, connection):
    def spent():
        [buffers] = connection.execute(BUFFERS).fetchone()
        return 1000 * cpu_seconds(), 1000 * usage(worker)[0], 1000 * postgres_seconds(), buffers

    began, before = time.time(), spent()
    started = start_steadily(SECONDS)
    costs = [(now - then) / started for now, then in zip(spent(), before, strict=True)]
    sizes = (int(each) / 1e6 for each in connection.execute(SIZES).fetchone())
    return began, time.time(), *costs, *sizes, usage(worker)[1]


def report(connection, began, ended, *measured):
    """Of the runs that finished in a period. It reads the whole table, so it waits for the end."""
    finished, latency = connection.execute(LATENCY, (began, ended)).fetchone()
    figures = (finished / (ended - began), *(latency or (0, 0)), *measured)
    return dict(zip(COLUMNS, figures, strict=True))


def main():
    engine.migrate()
    with (
        celery_worker("benchmarks.contestants.soak") as worker,
        psycopg.connect(given.database, autocommit=True) as connection,
    ):
        run_all(keys(WARM_UP))
        start_steadily(5)
        slow_sql("ANALYZE")
        with snapshot():
            measured = [period(worker, connection) for _ in range(PERIODS)]
        wait_for_all()
        periods = [report(connection, *each) for each in measured]
    print(json.dumps({"periods": periods}))


if __name__ == "__main__":
    main()
