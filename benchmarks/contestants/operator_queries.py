"""An operator's pages, with a month of finished runs stored and a few parked ones among them."""

import json
import statistics
import timeit

from werkzeug.test import create_environ

from benchmarks.contestants import given
from benchmarks.contestants.with_sagas import engine, run_all, slow_sql, workers
from sagas.console.web.access import Tokens
from sagas.console.web.site import Site

COPY = """
    INSERT INTO sagas_runs (id, saga, key, plan_id, state, version, progress, operations, history,
        input, generated, steps, error, parent_id, due_at, created_at, updated_at)
    SELECT left(hex, 8) || '-' || right(hex, 4) || '-7000-8000-000000000000', saga, md5(n::text),
        plan_id, CASE WHEN n % 50000 = 0 THEN 'manual_intervention' ELSE state END, version,
        progress, operations, history, input, generated, steps, error, parent_id, due_at, at, at
    FROM sagas_runs, generate_series({count}, 1, -1) n,
        LATERAL (SELECT created_at - n * 30 * 86400.0 / {count} AS at) moment,
        LATERAL (SELECT lpad(to_hex((at * 1000)::bigint), 12, '0') AS hex) digits
"""
PAGES = {
    "overview": "/",
    "newest runs": "/runs",
    "parked runs": "/runs?state=manual_intervention",
    "runs of a state that has none": "/runs?state=compensating",
    "search by key": "/runs?search=c4ca4238",
    "one run by key": "/runs/first",
    "metrics": "/metrics",
}
site = Site(Tokens("token", None))


def get(url):
    environ = create_environ(url, headers={"Authorization": "Bearer token"})
    assert site.respond(environ, "", environ["PATH_INFO"]).status_code == 200


def milliseconds(url):
    return 1000 * statistics.median(timeit.repeat(lambda: get(url), number=1, repeat=3))


engine.migrate()
with workers():
    run_all(["first"])
slow_sql(COPY.format(count=given.stored)), slow_sql("VACUUM ANALYZE")
print(json.dumps({name: milliseconds(url) for name, url in PAGES.items()}))
