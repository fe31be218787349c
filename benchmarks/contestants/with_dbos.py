"""A DBOS workflow of four steps: through a queue, with a queue per step, or called directly."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
from dbos import DBOS, SetWorkflowID

from benchmarks.contestants import given, measure, option, running, step, wait_until

POLL = option("poll", 0.05)
DBOS(
    config={
        "name": "bench",
        "system_database_url": given.database,
        "log_level": "ERROR",
        "enable_otlp": False,
        "sys_db_pool_size": 20,
        "executor_id": str(os.getpid()),
    }
)
one_step = DBOS.step()(step)


@DBOS.workflow()
def alone():
    one_step()


@DBOS.workflow()
def order():
    for number in range(4):
        if given.work == "queues":
            queues[number].enqueue(alone).get_result(
                polling_interval_sec=option("result_poll", 0.5)
            )
        else:
            one_step()


def run_one(key):
    with SetWorkflowID(key):
        order()


def run_all(keys):
    if option("direct"):
        with ThreadPoolExecutor(option("concurrency", 1)) as pool:
            list(pool.map(run_one, keys))
        return
    for key in keys:
        with SetWorkflowID(key):
            queue.enqueue(order)
    open_ones = "SELECT 1 FROM dbos.workflow_status WHERE status IN ('ENQUEUED', 'PENDING') LIMIT 1"
    wait_until(lambda: not watcher.execute(open_ones).fetchall())


DBOS.launch()
queue = DBOS.register_queue(
    "orders", worker_concurrency=option("concurrency"), polling_interval_sec=POLL
)
queues = [
    DBOS.register_queue(f"step{n}", polling_interval_sec=POLL)
    for n in range(4 * (given.work == "queues"))
]
if "helper" in sys.argv:
    print("ready", flush=True)
    signal.pause()
watcher = psycopg.connect(given.database, autocommit=True)
with ExitStack() as helpers:
    for _ in range(option("processes", 1) - 1):
        command = sys.executable, "-m", __spec__.name, "helper"
        helpers.enter_context(running(*command, stdout=subprocess.PIPE)).stdout.readline()
    measure(run_all, run_one)
os._exit(0)  # its shutdown waits for its pollers
