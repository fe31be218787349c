"""How long one run takes while another account's backlog drains."""

import json
import statistics
import time

from benchmarks.contestants import given, keys, option
from benchmarks.contestants.saga_app import order
from benchmarks.contestants.with_sagas import engine, slow_sql, sql, start_all, workers

engine.migrate()
start_all(keys(given.runs))
slow_sql("ANALYZE")
with workers():
    times = []
    for key in keys(21):  # the first also waits for the worker to start
        began = time.monotonic()
        run = order.start({"key": key, "account": 2}, priority=option("priority", 3))
        assert run.wait().state == "completed"
        times.append(1000 * (time.monotonic() - began))
    assert sql("SELECT count(*) FROM sagas_work")[0][0] > given.runs / 2
print(json.dumps({"median": statistics.median(times[1:]), "longest": max(times[1:])}))
