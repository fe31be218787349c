import json
import signal

import pytest

from tests.support.cluster import SHIPPED
from tests.support.waiting import until


@pytest.fixture
def cluster(make_cluster):
    return make_cluster("sqlite", "folder")


def fails(result, *words):
    return (
        result.returncode != 0
        and "Traceback" not in result.stderr
        and all(word in result.stderr for word in words)
    )


def test_start_reads_an_argument_a_file_or_stdin(cluster, tmp_path):
    order = json.dumps({"order_id": "from-file", "address": "Straße"}, ensure_ascii=False)
    (tmp_path / "order.json").write_text(order, encoding="utf-16")
    results = [
        cluster.cli("start", "plain", '{"order_id": "from-argument"}'),
        cluster.cli("start", "plain", tmp_path / "order.json"),
        cluster.cli("start", "plain", "-", input='\ufeff{"order_id": "from-stdin"}\r\n'),
    ]
    assert [each.returncode for each in results] == [0, 0, 0]
    keys = ["from-argument", "from-file", "from-stdin"]
    assert [each.stdout.strip() for each in results] == [
        cluster.sagas["plain"].get(k).id for k in keys
    ]
    assert [line.split()[-1] for line in cluster.cli("list").stdout.splitlines()[1:]] == keys[::-1]

    again = cluster.cli("start", "plain", input=order)
    assert fails(again, "nothing was started")
    assert again.stdout == results[1].stdout


@pytest.mark.parametrize(
    ("arguments", "input", "words"),
    [
        (["start", "plane", "{}"], "", "Did you mean 'plain'"),
        (["start", "plain"], '{"order_id": ', "line 1 column 14"),
        (["start", "plain"], '{"order_id": "a", "order_id": "b"}', "'order_id' twice"),
        (["start", "plain"], '{"order_id": "\\ud800"}', "the input"),
        (["start", "plain"], "[" * 100_000, "nested deeper"),
        (["start", "plain"], " " * 9_000_000, "larger than the limit"),
        (["start", "plain", "missing.json"], "", "missing.json"),
        (["show", "nobody"], "", "no run has the id or key"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_gets_a_clear_error(cluster, arguments, input, words):
    assert fails(cluster.cli(*arguments, input=input), words)
    assert cluster.sql("SELECT * FROM sagas_runs") == []


def test_an_operator_finds_and_repairs_runs(cluster, provider):
    provider.script("charge", "lost", "lose_reply")
    provider.script("ship", "stuck", "reject")
    provider.script("refund", "stuck", "reject")
    cancelled = cluster.start("plain", "unwanted")
    assert cluster.cli("cancel", "unwanted", "--reason", "\x1b[2Jtypo").returncode == 0
    assert fails(cluster.cli("cancel", cancelled.id), "already failed")
    assert "cancelled: \\x1b[2Jtypo" in cluster.cli("show", "unwanted").stdout

    cluster.worker()
    assert cluster.cli("start", "plain", '{"order_id": "good"}', "--wait").returncode == 0
    parked = cluster.cli("start", "plain", '{"order_id": "lost"}', "--wait")
    unwinding = cluster.cli("start", "plain", '{"order_id": "stuck"}', "--wait")
    lost, stuck = map(cluster.sagas["plain"].get, ("lost", "stuck"))
    assert fails(parked, "the run is parked at charge: its outcome is unknown")
    assert fails(unwinding, "the run is parked at charge.compensate: the compensation failed")
    assert f"sagas -A tests.apps.main resolve {lost.id} charge done --result JSON" in parked.stdout
    listed = cluster.cli("list", "--state", "manual_intervention").stdout.splitlines()[1:]
    assert [line.split()[0] for line in listed] == [stuck.id, lost.id]

    assert fails(cluster.cli("retry", lost.id), "cannot help")
    assert fails(cluster.cli("resolve", lost.id, "charge", "done"), "--result")
    assert cluster.cli("resolve", "lost", "charge", "done", "--result", '"ch_1"').returncode == 0
    assert cluster.cli("retry", "stuck", "--reason", "topped up").returncode == 0
    assert (lost.wait(60).result("charge"), stuck.wait(60).state) == ("ch_1", "failed")
    assert provider.ledger("lost") == SHIPPED
    assert "topped up" in cluster.cli("show", "stuck").stdout


def test_a_wait_that_times_out_says_what_the_run_waits_for(cluster):
    result = cluster.cli("start", "plain", '{"order_id": "o-1"}', "--timeout", "0")
    assert fails(result, "and goes on. reserve waits for a worker on the queue celery")


def test_a_database_that_is_down_is_named(cluster):
    cluster.configure(saga_database_url="sqlite:////no/such/folder/sagas.sqlite3")
    assert fails(cluster.cli("list"), "cannot use the database")


@pytest.mark.parametrize("whole_group", [True, False])
@pytest.mark.cold
def test_dev_migrates_prints_transitions_and_leaves_nothing_running(make_cluster, whole_group):
    cluster = make_cluster("sqlite", "folder", migrate=False)
    dev = cluster.spawn("sagas", "dev")
    until(lambda: dev.said("Ready"))
    run = cluster.start("queued")
    until(lambda: dev.said(f"run={run.id} saga=queued step=- attempt=- event=completed"))
    until(lambda: cluster.sql("SELECT finished_by FROM sagas_sweeper") == [("sagas.coordinate",)])
    dev.send(signal.SIGINT) if whole_group else dev.popen.send_signal(signal.SIGINT)
    assert dev.popen.wait(60) == 0
    assert dev.group_is_gone()
    assert "Traceback" not in dev.output
