"""The bytes that a finished run keeps, with its indexes and the free space in its pages."""

import json

from benchmarks.contestants import given, keys
from benchmarks.contestants.with_sagas import engine, run_all, slow_sql, sql, workers

SIZE = """
    SELECT sum(pg_total_relation_size(oid)) FROM pg_class
    WHERE relkind = 'r' AND relname LIKE 'sagas%'
"""
SPELLS = 10


def grow():
    """Each spell reuses the space that a vacuum has freed, as it would under autovacuum."""
    for _ in range(SPELLS):
        run_all(keys(given.runs // SPELLS))
        slow_sql("VACUUM")
    return int(sql(SIZE)[0][0])


engine.migrate()
with workers():
    first, second = grow(), grow()
[[row]] = sql("SELECT avg(pg_column_size(t)) FROM sagas_runs t")
print(json.dumps({"value": (second - first) / given.runs, "row": float(row)}))
