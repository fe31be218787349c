import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from random import Random
from threading import Thread

import click
from celery import Celery

from tests.chaos import report, rpc
from tests.chaos.customers import Customers
from tests.chaos.deployment import ROLES, WORKERS, Deployment, first_release
from tests.chaos.faults import ClusterFaults, MachineFaults
from tests.chaos.network import Loopback, Network, Unsupported
from tests.chaos.provider import Provider
from tests.chaos.servers import BROKERS
from tests.support.waiting import until

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)
BEFORE_THE_UPGRADE = 80  # orders


@click.command()
@click.option("--mode", type=click.Choice(["machine", "cluster"]), default="machine")
@click.option("--broker", type=click.Choice(list(BROKERS)), default="redis")
@click.option("--passes", default=5, help="How often to go through the list of faults.")
@click.option("--rate", default=20, help="The most orders in a second.")
@click.option("--orders", "most", default=100_000, help="The most orders in all.")
@click.option("--seed", default=1)
@click.option("--drain", default=180, help="Seconds for the runs to end after the last fault.")
@click.option("--only", multiple=True, help="Make a pass of only these faults, with no upgrade.")
@click.option("--keep", is_flag=True, help="Keep the logs even if all is well.")
def main(mode, broker, passes, rate, most, seed, drain, only, keep):
    for number in STOPS:
        signal.signal(number, stop)
    signal.alarm(900 + 300 * passes + 2 * drain)
    with ExitStack() as stack:
        network = cluster_network(stack) if mode == "cluster" else Loopback()
        folder, began = Path(tempfile.mkdtemp(prefix="sagas-chaos-")), time.time()
        print(f"{mode} on {broker}, seed {seed}, from {time.strftime('%X')}; logs in {folder}")
        deployment = stack.enter_context(Deployment(folder, network))
        deployment.start_servers(broker)
        customers = stack.enter_context(closing(Customers(deployment, Random(seed))))
        provider = Provider(customers.orders, seed, customers.send_webhook)
        server = stack.enter_context(rpc.Server((network.host("driver").address, 0), provider))
        Thread(target=server.serve_forever, daemon=True).start()
        deployment.provider = server.server_address
        stack.callback(ignore_stops)  # the first to run, so that nothing cuts the others short

        faults = (ClusterFaults if mode == "cluster" else MachineFaults)(deployment, Random(seed))
        schedule = list(only) * passes or faults.schedule(passes)
        if old_release := mode == "cluster" and not only and first_release(folder / "0.1.0"):
            deployment.release = old_release
        deployment.cli("migrate")
        deployment.start(
            *(("prefork", "threads", "service1", "beat", "web") if old_release else ROLES)
        )
        customers.begin(rate, most)
        if old_release:
            until(lambda: len(customers.orders) >= min(most, BEFORE_THE_UPGRADE))
            schedule.insert(0, "upgrade")
        gaps = Random(seed)
        for fault in schedule:
            time.sleep(gaps.uniform(0.5, 3))
            print(f"{time.time() - began:7.1f}  {fault.replace('_', ' ')}", end="", flush=True)
            print(f": {detail}" if (detail := getattr(faults, fault)()) else "", flush=True)
        time.sleep(2)  # so that the last fault has orders after it too
        customers.stop_ordering()
        with suppress(AssertionError):  # the report names what is left
            until(lambda: customers.are_served and deployment.unfinished() == 0, drain)
        broken = broken_processes(deployment, provider, drain)
        found = report.read(deployment, list(customers.orders.values()), provider)
        found.broken = broken
    counts = ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in Counter(schedule).items())
    print(f"\nIn {time.time() - began:.0f} s: {counts}", *found.lines(began), sep="\n")
    (folder / "histories.log").write_text("\n".join(found.histories(began)))
    if found.has_failed:
        sys.exit((folder / "histories.log").read_text() or 1)
    if not keep:
        shutil.rmtree(folder)


def cluster_network(stack):
    """The driver moves into a namespace too, before it has any thread or socket."""
    try:
        network = stack.enter_context(Network())
    except Unsupported as reason:
        print(f"Skipped, since this needs network namespaces and root's rights: {reason}")
        sys.exit()
    stack.enter_context(network.host("driver").entered())
    return network


def broken_processes(deployment, provider, seconds):
    """The others would do a broken worker's share, so each must take a task from its own queue."""
    ended = {role for role, process in deployment.processes.items() if not process.alive}
    give_up = time.monotonic() + seconds
    with Celery(broker=deployment.broker.url, set_as_current=False) as app:
        while (deaf := WORKERS.keys() - ended - provider.checked_in) and time.monotonic() < give_up:
            for name in deaf:
                app.send_task("chaos.check_in", [name], queue=name)
            time.sleep(0.5)
    return dict.fromkeys(ended, "it ended by itself") | dict.fromkeys(deaf, "it takes no tasks")


def stop(number, _):
    ignore_stops()
    sys.exit(f"\nStopped by {signal.Signals(number).name}")


def ignore_stops():
    for number in STOPS:
        signal.signal(number, lambda *_: None)


main()
