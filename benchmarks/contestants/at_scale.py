"""The rate on an empty database, then with a million finished runs and a long backlog."""

import json
import time
from pathlib import Path

from benchmarks.contestants import celery_worker, given, keys, wait_until
from benchmarks.contestants.with_sagas import APP, engine, slow_sql, sql, start_all, wait_for_all
from sagas.store.tables import metadata

# Copies of one finished run, with ids from the past and keys in no order.
COPY = """
    INSERT INTO sagas_{table} ({names}) SELECT {columns} FROM generate_series(1, {count}) n,
    (SELECT * FROM sagas_{table} WHERE {id} = '{run}' OFFSET 0) t ORDER BY n
"""
CHANGED = {"key": "md5(n::text)"} | dict.fromkeys(
    ("id", "run_id"), "lpad(to_hex(n), 8, '0') || '-0000-7000-8000-000000000000'"
)


def megabytes(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096 / 1e6


def published():
    return engine.broker()._producer.channel.client.info("commandstats")["cmdstat_lpush"]["calls"]


def drain(count):
    """Returns the rate, how many messages were sent again, and a worker's memory over time."""
    start_all(keys(count))
    sent, sizes = published(), []
    waiting = "SELECT 1 FROM sagas_runs WHERE state = 'started' LIMIT 1"
    with celery_worker(APP, "-n", "one") as worker, celery_worker(APP, "-n", "other"):
        wait_until(lambda: sql("SELECT 1 FROM sagas_runs WHERE state = 'pending' LIMIT 1"))
        began = time.monotonic()
        wait_until(lambda: sizes.append(megabytes(worker)) or not sql(waiting), 0.2)
        wait_for_all()
        rate = count / (time.monotonic() - began)
        wait_until(lambda: not sql("SELECT 1 FROM sagas_work LIMIT 1"), 0.2)
    return rate, published() - sent, sizes


engine.migrate()
empty_rate, *_ = drain(10_000)
[[run]] = sql("SELECT min(id) FROM sagas_runs")
for table, id in (("runs", "id"), ("operations", "run_id"), ("history", "run_id")):
    names = metadata.tables[f"sagas_{table}"].c.keys()
    lists = {"names": ", ".join(names), "columns": ", ".join(CHANGED.get(n, n) for n in names)}
    slow_sql(COPY.format(table=table, id=id, run=run, count=given.stored, **lists))
slow_sql("VACUUM ANALYZE"), slow_sql("CHECKPOINT")
[[size]] = sql("SELECT pg_database_size(current_database())")
rate, more_messages, sizes = drain(given.runs)
with celery_worker("benchmarks.contestants.celery_chain") as bare:
    wait_until(lambda: engine.app.control.ping(timeout=0.5))
    bare_size = megabytes(bare)
result = {
    "empty": empty_rate,
    "full": rate,
    "messages": more_messages,
    "bytes": size / given.stored,
}
print(json.dumps(result | {"early": sizes[len(sizes) // 10], "late": sizes[-1], "bare": bare_size}))
