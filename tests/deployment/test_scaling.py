from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Event

import pytest

from tests.support.cluster import SHIPPED, events
from tests.support.waiting import until


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_workers_come_and_go_under_load_and_no_run_parks(make_cluster, broker):
    """The charge is neither idempotent nor reconciled, so one lost report would park its run."""
    cluster, enough, runs = make_cluster(broker=broker, saga_lease=None), Event(), []

    def keep_twenty_in_flight():
        for number in count():
            runs.append(cluster.start("plain", f"o-{number}"))
            if number >= 20:
                runs[number - 20].wait(90)
            if enough.is_set():
                return

    old = cluster.worker()
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(keep_twenty_in_flight)
        try:
            for kind in ("threads", "prefork", "solo"):
                new = cluster.worker(pool=kind)
                until(lambda: new.said("event=completed"))  # noqa: B023
                assert old.stop() == 0
                old = new
        finally:
            enough.set()
    load.result()
    for number, run in enumerate(runs):
        assert run.wait(90).state == "completed"
        assert cluster.provider.ledger(f"o-{number}") == SHIPPED
        assert "unknown" not in events(run)
