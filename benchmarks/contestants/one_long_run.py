"""One run with many steps or items: its seconds, and its bytes of log and of rows."""

import json
import time

from benchmarks.contestants import wait_until
from benchmarks.contestants.saga_app import order
from benchmarks.contestants.with_sagas import FIELDS, engine, sql, workers

LOG = "SELECT pg_current_wal_lsn() - '0/0'"
ROWS = " + ".join(
    f"(SELECT coalesce(sum(pg_column_size(t)), 0) FROM sagas_{name} t)"
    for name in ("runs", "operations", "history")
)
# The counters for metrics are written a little later, and belong to the run's bytes.
COUNTED = """
    SELECT (SELECT sum(value) FROM sagas_counters WHERE name = 'done')
        = (SELECT count(*) FROM sagas_operations WHERE body LIKE '%"attempts"%')
        + (SELECT count(*) FROM sagas_runs, regexp_matches(operations, '"attempts"', 'g'))
"""

engine.migrate()
with workers():
    wait_until(lambda: sql("SELECT 1 FROM sagas_leases"))
    order.start({"key": "warm", "items": [1] * 20}).wait()
    wait_until(lambda: sql(COUNTED)[0][0], 0.2)
    [[log]], [[rows]], began = sql(LOG), sql(f"SELECT {ROWS}"), time.monotonic()
    run = order.start({"key": "long", **FIELDS})
    wait_until(
        lambda: sql(f"SELECT 1 FROM sagas_runs WHERE id = '{run.id}' AND state = 'completed'")
    )
    took = time.monotonic() - began
    wait_until(lambda: sql(COUNTED)[0][0], 0.2)
    print(
        json.dumps(
            {
                "value": took,
                "log": int(sql(LOG)[0][0] - log),
                "rows": sql(f"SELECT {ROWS}")[0][0] - rows,
            }
        )
    )
