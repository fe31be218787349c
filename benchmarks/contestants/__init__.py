"""Each is a program that reads its work from BENCH, and prints what it measured as JSON."""

import asyncio
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

DEFAULTS = {"work": "empty", "runs": 1000, "latency": False}
given = SimpleNamespace(**DEFAULTS | json.loads(os.environ.get("BENCH", "{}")))
IO_SECONDS = 0.05
WARM_UP = 100
_keys = count()


def option(name, default=None):
    return getattr(given, name, default)


def keys(number):
    return [f"{os.getpid()}-{next(_keys)}" for _ in range(number)]


def step():
    if given.work == "io":
        time.sleep(IO_SECONDS)


def cpu_seconds():
    """Of the whole machine: the caller, the workers, the database and the broker."""
    with open("/proc/stat") as stat:
        user, nice, system, _, _, irq, softirq = map(int, stat.readline().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def postgres_seconds():
    """Of the processes that serve this contestant's database."""
    total, name = 0, given.database.rpartition("/")[2].encode()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if name in (title := (process / "cmdline").read_bytes()) and title.startswith(
                b"postgres"
            ):
                total += int((process / "schedstat").read_text().split()[0])
    return total / 1e9


def p99(times):
    return statistics.quantiles(times, n=100)[-1]


async def call_each(call, keys):
    """From so many callers at once."""

    async def caller():
        while keys:
            await call(keys.pop())

    await asyncio.gather(*(caller() for _ in range(option("callers", 256))))


async def call_steadily(call, keys):
    """At `given.rate`, however long the calls take. Returns each one's seconds from its turn."""

    async def timed(key, due):
        await call(key)
        return time.monotonic() - due

    calls, began = [], time.monotonic()
    for number, key in enumerate(keys):
        due = began + number / given.rate
        await asyncio.sleep(due - time.monotonic())
        calls.append(asyncio.create_task(timed(key, due)))
    return await asyncio.gather(*calls)


def measure(run_all, run_one=None, run_steadily=None):
    """Each takes keys, and returns when those runs have ended; the last with their seconds."""
    run_all(keys(min(option("warm_up", WARM_UP), given.runs)))
    database = postgres_seconds()
    cpu, began, times = cpu_seconds(), time.monotonic(), []
    if given.latency:
        for key in keys(given.runs):
            time.sleep(0.03)  # so that the system is idle again
            began = time.monotonic()
            run_one(key)
            times.append(time.monotonic() - began)
        result = {"value": 1000 * statistics.median(times)}
    elif option("rate"):
        result = {"value": 1000 * p99(run_steadily(keys(given.runs)))}
    else:
        run_all(keys(given.runs))
        result = {"value": given.runs / (time.monotonic() - began)}
    result["cpu"] = 1000 * (cpu_seconds() - cpu) / given.runs
    result["database"] = 1000 * (postgres_seconds() - database) / given.runs
    print(json.dumps(result), flush=True)


def wait_until(condition, pause=0.01):
    give_up = time.monotonic() + 900
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(pause)


@contextmanager
def running(*command, **options):
    output = None if "BENCH_LOGS" in os.environ else subprocess.DEVNULL
    options = {"stdout": output, "stderr": output} | options
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield process
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def celery_worker(module, *more):
    pool = option("pool", "prefork"), "-c", option("concurrency", 2)
    quiet = ("--without-mingle", "--without-gossip", "--without-heartbeat")
    return running(
        sys.executable, "-m", "celery", "-A", module, "worker", "-P", *pool, *quiet, *more
    )


def celery_workers(module):
    stack = ExitStack()
    for number in range(option("workers", 1)):
        stack.enter_context(celery_worker(module, "-n", f"worker{number}"))
    return stack
