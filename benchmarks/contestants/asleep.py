"""The milliseconds of a sweep, with no runs and then with many asleep on timers."""

import json
import statistics
import timeit

from benchmarks.contestants import given, keys, wait_until
from benchmarks.contestants.with_sagas import engine, slow_sql, sql, start_all, workers
from sagas.runtime import coordinator


def sweep():
    slow_sql("VACUUM ANALYZE")
    times = timeit.repeat(lambda: coordinator.sweep(engine, "bench"), number=1, repeat=200)
    return 1000 * statistics.median(times)


engine.migrate()
empty = sweep()
with workers():
    start_all(keys(given.runs))
    wait_until(lambda: not sql("SELECT 1 FROM sagas_work LIMIT 1"), 0.5)
    wait_until(
        lambda: not sql("SELECT 1 FROM sagas_runs WHERE due_at < created_at + 80000 LIMIT 1"), 0.5
    )
print(json.dumps({"empty": empty, "asleep": sweep()}))
