"""How long failures hold things up, on default settings."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import ROUNDS, Bench
from tests.support.cluster import Cluster
from tests.support.servers import Postgres, Redis


@contextmanager
def on_defaults(postgres: Postgres, redis: Redis) -> Iterator[Cluster]:
    defaults = {"saga_lease": None, "saga_sweep_interval": None}
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        cluster = Cluster(Path(folder), postgres.create_database(), redis, **defaults)
        with closing(cluster):
            yield cluster


def takeover(cluster: Cluster, beat: bool) -> float:
    """From killing a worker in mid-charge until another has completed the run."""
    gate = cluster.provider.gate("charge", "o-1", "after")
    doomed = cluster.worker()
    if beat:
        cluster.beat()
    run = cluster.start("queued")
    gate.reached()
    cluster.worker()
    doomed.kill()
    began = time.monotonic()
    assert run.wait(60).state == "completed"
    return time.monotonic() - began


def frozen_start(cluster: Cluster) -> float:
    """The slowest of five starts while the broker is frozen."""
    cluster.broker.freeze()
    times = []
    for number in range(5):
        began = time.monotonic()
        cluster.start("plain", f"o-{number}")
        times.append(time.monotonic() - began)
    cluster.broker.start()
    return max(times)


def recovery(bench: Bench) -> None:
    cases = {
        "takeover of a killed worker's run, with beat": lambda each: takeover(each, True),
        "the same without beat": lambda each: takeover(each, False),
        "start() with a frozen broker": frozen_start,
    }
    for name, measure in cases.items():
        times = []
        for _ in range(ROUNDS):
            with on_defaults(bench.postgres, bench.redis) as cluster:
                times.append(measure(cluster))
        print(f"{name}: {min(times):.1f} to {max(times):.1f} s", flush=True)
