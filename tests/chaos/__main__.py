import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, redirect_stdout, suppress
from functools import partial
from io import StringIO
from itertools import cycle
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from threading import Event, Thread

import click

from sagas.store.failures import UNAVAILABLE
from tests.across.conftest import Services
from tests.apps.orders import order_saga
from tests.chaos import LONGEST_FREEZE
from tests.chaos.audit import audit
from tests.support import servers
from tests.support.cluster import QUEUES

STYLES = ("local", "remote", "checkout")
IN_FLIGHT = 300
UNFINISHED = "SELECT count(*) FROM sagas_runs WHERE state IN ('started', 'pending', 'compensating')"
SUBSCRIBERS = "inventory payments shipping orders"


class Chaos:
    def __init__(self, cluster, postgres, random):
        self.cluster, self.postgres, self.random = cluster, postgres, random
        self.done, self.calm = Counter(), Event()
        worker = partial(cluster.worker, TEST_SUBSCRIBERS=SUBSCRIBERS)
        self.roles = [
            partial(worker, concurrency=3),
            partial(worker, pool="threads", concurrency=6),
            partial(cluster.service, "services", concurrency=8),
            partial(cluster.service, "services", pool="prefork", concurrency=2),
            cluster.beat,
        ]
        self.processes = [role() for role in self.roles]

    def rage(self):
        harms = (
            [self.kill] * 3
            + [self.freeze] * 2
            + [self.flush_broker, self.restart_broker, self.crash_postgres]
        )
        while not self.calm.is_set():
            for harm in self.random.sample(harms, len(harms)):
                if self.calm.wait(self.random.uniform(0.5, 3)):
                    return
                harm()
                self.done[harm.__name__] += 1

    def kill(self):
        index = self.random.randrange(len(self.roles))
        self.processes[index].kill()
        self.processes[index] = self.roles[index]()

    def freeze(self):
        process = self.random.choice(self.processes)
        process.send(signal.SIGSTOP)
        time.sleep(self.random.uniform(1, LONGEST_FREEZE))
        process.send(signal.SIGCONT)

    def flush_broker(self):
        self.cluster.broker.flush([*QUEUES, "mail", "services", "sagas.inbox.remote"])

    def restart_broker(self):
        self.cluster.broker.stop()
        self.cluster.broker.start()

    def crash_postgres(self):
        self.postgres.stop()
        self.postgres.start()


def make_provider_flaky(provider, random):
    for call in ("reserve", "charge", "ship", "confirm", "refund", "release"):
        fates = (
            ["ok"] * 94
            + ["lose_reply"] * 2
            + ["drop", "busy"]
            + ["reject"] * 5 * (call in ("charge", "ship"))
        )
        provider.script(call, "*", *random.choices(fates, k=100_000))


def unfinished(cluster):
    with suppress(*UNAVAILABLE):
        return cluster.sql(UNFINISHED)[0][0]
    return IN_FLIGHT


def one_by_one(saga, keys):
    for key in keys:
        saga.start({"order_id": key})


def in_batches(saga, keys):
    saga.start_many({"order_id": key} for key in keys)


def feed(cluster, orders, give_up):
    """A start that fails is repeated, as a client would. Returns once every run is at rest."""
    waiting, ways = list(orders.items()), cycle([one_by_one, in_batches])
    while time.monotonic() < give_up:
        room = IN_FLIGHT - unfinished(cluster)
        if not waiting and room == IN_FLIGHT:
            return
        with suppress(*UNAVAILABLE):
            start = next(ways)
            for saga in STYLES if room > 0 else ():
                start(cluster.sagas[saga], [key for key, each in waiting[:room] if each == saga])
            del waiting[: max(0, room)]
        time.sleep(0.2)


@click.command()
@click.option("--orders", "count", default=10_000)
@click.option("--broker", type=click.Choice(["redis", "rabbitmq"]), default="redis")
@click.option("--seed", default=1)
def main(count, broker, seed):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    orders, began = {f"o-{n}": STYLES[n % 3] for n in range(count)}, time.monotonic()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        postgres = stack.enter_context(servers.Postgres())
        running = stack.enter_context(
            {"redis": servers.Redis, "rabbitmq": servers.RabbitMQ}[broker]()
        )
        stack.enter_context(redirect_stdout(StringIO()))
        cluster = stack.enter_context(
            closing(Services(folder, postgres.create_database(), running))
        )
        cluster.module = "tests.chaos.app"
        cluster.sagas["local"] = order_saga("local", queues=True, reconciled=True)
        make_provider_flaky(cluster.provider, Random(seed))
        chaos = Chaos(cluster, postgres, Random(seed))
        raging = Thread(target=chaos.rage)
        raging.start()
        try:
            feed(cluster, orders, give_up=began + 60 + count / 8)
        finally:
            chaos.calm.set()
            raging.join()
        states, findings = audit(cluster, orders)
        wrong = [order for found in findings.values() for order in found[:3]]
        evidence = [cluster.cli("show", order).stdout for order in wrong]
        evidence += map(str, cluster.sql("SELECT * FROM sagas_work LIMIT 10") if wrong else ())
        findings["processes that ended by themselves"] = [
            each.log.name for each in chaos.processes if not each.alive
        ]
    print(f"{count:,} orders on {broker} in {time.monotonic() - began:.0f} s")
    for name, number in (*chaos.done.items(), *sorted(states.items())):
        print(f"{number:>7,}  {name.replace('_', ' ')}")
    for name, found in findings.items():
        print(f"{len(found):>7,}  {name}  {' '.join(found[:10])}")
    if any(findings.values()):
        sys.exit("\n".join(evidence) or 1)


main()
