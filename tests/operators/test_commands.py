import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.fernet import Fernet

import sagas
from sagas.core.events import Work
from sagas.runtime import retention
from sagas.store import upkeep
from tests.apps import orders, shapes
from tests.apps.incidents import add, new
from tests.operators.conftest import HOSTILE, cli, fill
from tests.support.cluster import SHIPPED, reaches
from tests.support.waiting import until


def keys(line, *more):
    return [each["key"] for each in cli(f"list --json {line}", *more)["runs"]]


def test_finding_grouping_and_repairing_many(on_each_database):
    runs = fill(on_each_database)
    assert keys("--state manual_intervention --step charge") == [
        "stuck-2",
        "stuck-1",
        HOSTILE,
        "lost-1",
    ]
    assert keys("--step charge.compensate --newer-than 1h") == ["stuck-2", "stuck-1"]
    assert keys("--state failed --state completed") == ["declined", "good"]
    assert keys("--step ship") == ["declined"]
    assert keys("--older-than 1h") == keys("--saga other") == keys("--search %") == []
    assert keys("--search", HOSTILE) == [HOSTILE]
    first = cli("list --json --limit 4")
    assert keys(f"--limit 4 --before {first['next']}") == ["declined", "good"]
    groups = cli("list --group --json --state manual_intervention")
    assert [(each["count"], each["steps"]) for each in groups] == [
        (2, ["charge"]),
        (2, ["charge.compensate"]),
    ]
    assert "the compensation failed: Declined" in cli("list --group")
    assert "not a duration" in cli("list --older-than soon", code=1)

    for unclear in ("retry", "cancel good --all"):
        assert "give either RUN" in cli(unclear, code=2)
    assert "2 of 4 runs would be retried" in cli("retry --all --dry-run")
    assert len(keys("--state manual_intervention")) == 4
    done = cli("retry --saga plain --json --by ann --reason", "topped up")
    assert [each["changed"] for each in done] == [True, True, False, False]
    [entry] = (each for each in reaches(runs["stuck-1"], "failed").history if each.by)
    assert (entry.event, entry.by, entry.detail) == ("retried", "ann", "topped up")
    assert "no run could be retried" in cli("retry --all", code=1)


def test_a_parked_run_says_what_is_known_and_its_commands_work(cluster):
    runs = fill(cluster)
    assert "Done and not undone: reserve. Whether charge took effect is not known." in cli(
        "show lost-1"
    )
    shown = cli("show --json lost-1")
    assert "Private" not in str(shown)
    assert cli("show --json --payloads lost-1")["payloads"]["input"]["card"] == "**********"
    command = shown["parked"][0]["ways_out"][0]["command"].replace("JSON", """'"ch_1"'""")
    cli(shlex.join(shlex.split(command)[1:]))
    assert reaches(runs["lost-1"], "completed").result("charge") == "ch_1"
    assert 's1["charge: unknown"]' in cli("diagram", HOSTILE)


def test_signals_pauses_and_diagrams(make_cluster):
    make_cluster("sqlite", "folder")
    run = shapes.define()["approved"].start({"order_id": "o-1"})
    assert "by" in cli("signal o-1 approval {}", code=1)
    assert cli("signal --json o-1 approval", '{"by": "ann"}')["changed"]
    assert "already had approval" in cli("signal o-1 approval", '{"by": "ann"}', code=1)
    cli("pause approved first --by ann --reason outage")
    assert "first was paused by ann: outage." in cli(f"show {run.id}")
    cli("resume approved first")
    cli("resume approved first", code=1)
    chart = cli("diagram parallel")
    assert {"s0 --> s1", "s0 --> s3", "s1 --> s4", "s3 --> s4"} <= set(
        map(str.strip, chart.splitlines())
    )
    assert "s0 --> s4" not in chart


@pytest.mark.parametrize(("key_ttl", "warns"), [(90, True), (120, False)])
def test_check_warns_of_a_key_that_expires_before_any_resend(make_cluster, key_ttl, warns):
    make_cluster("sqlite", "folder")
    add(saga := new("brief"), "call", idempotent=True, timeout=30, settle=60, key_ttl=key_ttl)
    warnings = " ".join(cli("check --json")["warnings"])
    assert (f"{saga.name}.call parks on its first error" in warnings) is warns


def test_check_refuses_code_that_would_strand_runs(make_cluster):
    cluster = make_cluster("sqlite", "folder", migrate=False)
    assert "no saga tables" in cluster.cli("check").stdout
    cluster.engine.migrate()
    run = cluster.start("deployed")
    report = cluster.cli("check")
    assert report.returncode == 0
    for words in (
        "plain.charge parks on its first error",
        "no live worker on the queue payments",
        "Last sweep: never",
    ):
        assert words in report.stdout
    assert "reconciled.charge parks" not in report.stdout

    def errors():
        return " ".join(cli("check --json", code=1)["errors"])

    cluster.python("sagas", "-A", cluster.module, "check", TEST_VERSION="2")  # which retires a step
    sagas.Saga("deployed", input=orders.Order, key="order_id").step(name="ship")(lambda: None)
    assert f"deployed.wrap is gone (retire it instead): 1 in flight, such as {run.id}" in errors()
    cluster.configure(saga_secret_keys=[Fernet.generate_key().decode()])
    assert "opens a stored secret" in errors()


def test_check_sees_a_handler_that_names_what_older_runs_lack(make_cluster):
    cluster = make_cluster("sqlite", "folder")
    cluster.start("unstorable")
    changed = sagas.Saga("unstorable", input=orders.Order, key="order_id")
    changed.step(name="screen")(lambda: None)
    changed.step(name="charge")(lambda screen: None)
    changed.step(name="ship")(lambda charge: None)
    [error] = (each for each in cli("check --json", code=1)["errors"] if "unstorable" in each)
    assert "unstorable.charge cannot be called: <lambda> names 'screen'" in error


def test_two_pruners_under_load_and_a_pruned_runs_message_comes_again(
    on_each_database, monkeypatch
):
    cluster, provider = on_each_database, on_each_database.provider
    monkeypatch.setattr(upkeep, "BATCH", 7)
    cluster.configure()  # a store builds its statements once
    gate = provider.gate("ship", "live")
    provider.script("charge", "parked", "lose_reply")
    cluster.worker(pool="threads", concurrency=4)
    live, parked = cluster.start("plain", "live"), cluster.start("plain", "parked")
    runs = cluster.sagas["plain"].start_many({"order_id": f"o-{n}"} for n in range(60))
    batches = []

    def prune(_):
        until(lambda: batches.extend(retention.prune(cluster.engine, 0)) or sum(batches) >= 60)

    with ThreadPoolExecutor() as pool:
        list(pool.map(prune, range(2)))
    assert (sum(batches), max(batches) <= 7) == (60, True)
    assert keys("") == ["parked", "live"]
    assert len(cluster.sql("SELECT 1 FROM sagas_runs WHERE history <> ''")) == 2

    late = Work(runs[0].id, "plain", "charge", False, 1, "celery", 9)
    cluster.engine.broker().announce([late], 0, wait=True)
    again = cluster.start("plain", "o-0")
    assert (again, again.created, again.wait(1).state, again.status().pruned) == (
        runs[0],
        False,
        "completed",
        True,
    )
    with pytest.raises(sagas.Conflict, match="cents"):
        cluster.start("plain", "o-0", cents=1)
    assert "pruned" in cli("cancel o-0", code=1)
    gate.open()
    assert (live.wait(60).state, parked.wait(60).state) == ("completed", "manual_intervention")
    assert provider.ledger("o-0") == provider.ledger("live") == SHIPPED


def test_nothing_is_pruned_until_retention_is_set(cluster):
    fill(cluster)
    assert "saga_retention" in cli("prune", code=2)
    cli("prune --older-than 1d", code=1)
    assert cli("prune --json --dry-run --older-than 0s") == {"runs": 2}
    assert len(keys("")) == 6
    cluster.processes[0].kill()
    cluster.configure(saga_retention=0.5)
    cluster.worker(pool="threads")
    until(lambda: len(keys("")) == 4)


def test_erasing_takes_a_runs_data_and_its_childrens(make_cluster, database):
    cluster = make_cluster(database)
    cluster.module, defined = "tests.apps.shapes", shapes.define()
    run = defined["parent"].start({"order_id": "o-1", "accounts": ["private"]})
    assert "only a completed or failed run" in cli(f"erase {run.id}", code=1)
    cluster.worker(pool="threads")
    child = run.wait(60).steps["child"].child
    assert "erase that one" in cli(f"erase {child}", code=1)
    until(lambda: not cluster.waiting())
    cli(f"erase {run.id} --by ann --reason request-7")
    stored = str(
        [cluster.sql(f"SELECT * FROM sagas_{name}") for name in ("runs", "operations", "history")]
    )
    assert "private" not in stored
    assert "inner-o-1" not in stored
    assert "erased  request-7 (by ann)" in cli(f"show {run.id}")
    assert not defined["parent"].start({"order_id": "o-1"}).created


def test_after_rekey_the_old_key_can_go(on_each_database):
    cluster = on_each_database
    worker = cluster.worker(pool="threads")
    finished = cluster.start("asynchronous", "finished")
    finished.wait(60)
    worker.kill()
    waiting, new = cluster.start("plain"), Fernet.generate_key().decode()
    cluster.configure(saga_secret_keys=[new, *cluster.config["saga_secret_keys"]])
    assert cli("rekey --json") == {"values": 3}
    cluster.configure(saga_secret_keys=[new])
    cluster.worker(pool="threads")
    assert cluster.run(waiting.id).wait(60).state == "completed"
    assert (
        cluster.run(finished.id).status().result("charge").voucher.get_secret_value() == "v-secret"
    )
