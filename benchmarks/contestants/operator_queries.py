"""An operator's pages, with a month of finished runs stored and a few parked ones among them."""

import json
import statistics
import timeit
from datetime import UTC, datetime, timedelta
from functools import partial

from werkzeug.test import create_environ

from benchmarks.contestants import given
from benchmarks.contestants.with_sagas import engine, run_all, slow_sql, sql, workers
from sagas.console.web.access import Tokens
from sagas.console.web.site import Site
from sagas.core.state import State
from sagas.store.queries import Filter

COPY = """
    INSERT INTO sagas_runs (id, saga, key, plan_id, state, version, progress, operations, history,
        input, generated, steps, error, parent_id, due_at, created_at, updated_at)
    SELECT left(hex, 8) || '-' || right(hex, 4) || '-7000-8000-000000000000',
        CASE WHEN n % 10000 = 7 THEN 'rare' ELSE saga END, 'o-' || md5(n::text), plan_id,
        CASE WHEN n % 50000 = 0 THEN 'manual_intervention' WHEN n % 20 = 0 THEN 'failed'
            ELSE state END,
        version, progress, operations, history, input, generated, steps, error, parent_id, due_at,
        at, at
    FROM sagas_runs, generate_series({count}, 1, -1) n,
        LATERAL (SELECT created_at - n * 30 * 86400.0 / {count} AS at) moment,
        LATERAL (SELECT lpad(to_hex((at * 1000)::bigint), 12, '0') AS hex) digits
"""
# Half of the runs share a region, and about fifteen a customer.
LABEL = """
    INSERT INTO sagas_labels (run_id, name, value, created_at)
    SELECT id, name, value, created_at FROM sagas_runs, LATERAL (VALUES
        ('region', CASE WHEN key < 'o-8' THEN 'north' ELSE 'south' END),
        ('customer', right(key, 4))) labels (name, value)
"""
FIRST_COPY = "o-c4ca4238a0b923820dcc509a6f75849b"
PAGES = {
    "overview": "/",
    "newest runs": "/runs",
    "parked runs": "/runs?state=manual_intervention",
    "runs of a state that has none": "/runs?state=compensating",
    "search by key": f"/runs?search={FIRST_COPY[:10]}",
    "search that every key matches": "/runs?search=o-",
    "one run by key": "/runs/first",
    "metrics": "/metrics",
}
site = Site(Tokens("token", None))


def get(url):
    environ = create_environ(url, headers={"Authorization": "Bearer token"})
    assert site.respond(environ, "", environ["PATH_INFO"]).status_code == 200


def query(where, before=None):
    assert engine.store.queries.runs(engine.database.search, where, 51, before)


def calls():
    [[deep]] = sql("SELECT id FROM sagas_runs ORDER BY id OFFSET 1000 LIMIT 1")
    day = datetime.now(UTC) - timedelta(days=20)
    queries = {
        "no filter": [Filter()],
        "a state": [Filter(states=(State.FAILED,))],
        "a rare saga": [Filter(saga="rare")],
        "a common label": [Filter(labels=(("region", "north"),))],
        "a rare label": [Filter(labels=(("customer", FIRST_COPY[-4:]),))],
        "a key": [Filter(key=FIRST_COPY)],
        "a search": [Filter(search=FIRST_COPY[:10])],
        "a search that every key matches": [Filter(search="o-")],
        "since and until": [Filter(since=day, until=day + timedelta(days=1))],
        "a deep page": [Filter(), deep],
    }
    pages = {name: partial(get, url) for name, url in PAGES.items()}
    return pages | {f"query with {name}": partial(query, *each) for name, each in queries.items()}


def milliseconds(call):
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=15))


def fill():
    engine.migrate()
    with workers():
        run_all(["first"])
    slow_sql(COPY.format(count=given.stored)), slow_sql(LABEL), slow_sql("VACUUM ANALYZE")


if __name__ == "__main__":
    fill()
    print(json.dumps({name: milliseconds(call) for name, call in calls().items()}))
