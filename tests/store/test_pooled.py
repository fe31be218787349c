"""Behind a pooler, whose two server connections every client shares."""

from contextlib import ExitStack

import psycopg
import pytest
from sqlalchemy import Text, bindparam, cast, exc, func, select
from sqlalchemy.types import Integer

from tests.support.in_process import WorkerInProcess
from tests.support.servers import PgBouncer
from tests.support.waiting import until

SETTINGS = ("plan_cache_mode", "enable_seqscan", "jit", "synchronous_commit", "lock_timeout")
SHOWN = select(*(func.current_setting(each) for each in SETTINGS))


@pytest.fixture
def pooled(cluster, postgres):
    with PgBouncer(postgres) as bouncer:
        url = bouncer.in_front_of(cluster.config["saga_database_url"])
        cluster.configure(saga_database_url=url)
        yield cluster


@pytest.fixture
def work_off(pooled, monkeypatch):
    worker = WorkerInProcess(pooled, monkeypatch)

    def work_off(name):
        runs = [worker.saga.start({"order_id": f"{name}'\\$1 é {n}"}) for n in range(3)]
        until(lambda: worker.work() or all(run.status().state == "completed" for run in runs))

    return work_off


def on_each_server(cluster, statement):
    """As other clients. An open transaction keeps one server connection from the next client."""
    url = cluster.config["saga_database_url"]
    with ExitStack() as stack:
        cursors = [stack.enter_context(psycopg.connect(url)).execute(statement) for _ in range(2)]
        return [row for each in cursors if each.description for row in each]


def test_statements_are_planned_once_and_no_setting_is_left(pooled, work_off, postgres):
    settings = "SELECT name, setting FROM pg_settings WHERE name !~ '^plpgsql' ORDER BY 1"
    before, logged = on_each_server(pooled, settings), len(postgres.process.output)
    work_off("first")
    on_each_server(pooled, "DEALLOCATE ALL")
    work_off("second")
    plans = (
        "SELECT generic_plans, custom_plans FROM pg_prepared_statements WHERE name !~ 'prepared'"
    )
    generic, custom = map(sum, zip(*on_each_server(pooled, plans), strict=True))
    assert (generic >= 15, custom) == (True, 0)
    assert on_each_server(pooled, settings) == before
    left = on_each_server(pooled, "SELECT current_setting('sagas.text_1', true)")
    assert set(left) <= {("",), (None,)}
    assert "ERROR" not in postgres.process.output[logged:]


def test_a_plan_is_made_under_our_settings(pooled):
    database = pooled.engine.database
    database.hot(SHOWN)
    [_, [shown]] = (database.execute(SHOWN, {}) for _ in range(2))
    assert shown[:3] == ("force_generic_plan", "off", "off")


def test_an_error_does_not_quote_the_values(pooled, postgres):
    database, given = pooled.engine.database, bindparam("given", type_=Text)
    statement = database.hot(select(1 / cast(func.strpos(given, "fine"), Integer)))
    database.execute(statement, {"given": "fine"})
    with pytest.raises(exc.DataError, match="sagas_execute") as raised:
        database.execute(statement, {"given": "12 Private Lane"})
    assert "Private Lane" not in str(raised.value) + postgres.process.output


def test_a_process_goes_on_when_the_function_is_taken_away(pooled):
    for number in range(4):
        if number == 2:
            pooled.sql("DROP FUNCTION sagas_execute")
        assert pooled.start("plain", f"o-{number}").created


def test_runs_complete_without_the_function(pooled, work_off):
    pooled.sql("DROP FUNCTION sagas_execute")
    work_off("plain")
