"""The example shops over HTTP, judged by the ledger of the providers in `workers`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import SHIPPED
from tests.support.processes import free_port
from tests.support.waiting import until
from tests.support.web import checkout, fetch, outcome
from workers import providers

FLASK = ("flask", "--app", "examples.flask_shop")
SHOPS = {
    "django": ("examples.django_shop", "orders_order", [("examples.django_shop", "migrate")]),
    "flask": (
        "examples.flask_shop.worker",
        "orders",
        [(*FLASK, "create-tables"), (*FLASK, "sagas", "migrate")],
    ),
}


def ledger(order_id):
    return [effect.call for effect in providers.effects(order_id)]


@pytest.mark.parametrize("framework", SHOPS)
def test_a_shop_takes_each_order_exactly_once(make_project, framework, database, monkeypatch):
    app, table, migrations = SHOPS[framework]
    shop = make_project(app, database)
    monkeypatch.setenv("SHOP_DATA", str(shop.folder))
    if database == "sqlite":
        shop.configure(saga_database_url=f"sqlite:///{shop.folder}/shop.sqlite3")
    else:
        shop.environment["DATABASE_URL"] = shop.config["saga_database_url"]
    shop.environment |= shop.shop_settings()
    for command in migrations:
        shop.python(*command)
    port = free_port()
    options = ("--bind", f"127.0.0.1:{port}", "--threads", 8)
    web = shop.background("gunicorn", *options, f"tests.apps.faulty_web:{framework}()")
    until(lambda: fetch(port, "/")[0])
    # Before there is a sweeper, which could publish first and so spare the web process.
    checkout(port, "died", fault="die")
    until(lambda: web.said("SIGKILL"))
    shop.worker()
    until(lambda: fetch(port, "/")[0])

    assert outcome(port, checkout(port, "good")) == "completed"
    assert outcome(port, checkout(port, "declined", card="tok_declined")) == "failed"
    assert (ledger("good"), ledger("declined")) == (SHIPPED, ["reserve", "release"])

    with ThreadPoolExecutor(6) as pool:
        clicks = list(pool.map(lambda _: checkout(port, "clicked"), range(6)))
    assert clicks == [clicks[0]] * 6
    assert (outcome(port, clicks[0]), ledger("clicked")) == ("completed", SHIPPED)
    assert checkout(port, "clicked", cents=1)[0] == 409

    assert checkout(port, "bad", cents="many")[0] == 400
    for body in ("{", "[]", "[" * 100_000):
        assert fetch(port, "/orders", body)[0] == 400
    assert checkout(port, "rolled-back", fault="rollback")[0] == 500

    [(run_id,)] = shop.sql("SELECT id FROM sagas_runs WHERE key = 'died'")
    assert (shop.run(run_id).wait(60).state, ledger("died")) == ("completed", SHIPPED)

    placed = [("clicked",), ("declined",), ("died",), ("good",)]
    assert shop.sql(f"SELECT order_id FROM {table} ORDER BY 1") == placed
    assert shop.sql("SELECT key FROM sagas_runs ORDER BY 1") == placed
    assert ledger("rolled-back") == []
