"""The comparisons. Each prints a table for docs/performance.md."""

import statistics
import subprocess
import sys
import timeit
from itertools import product
from tempfile import TemporaryDirectory

from benchmarks.harness import ROUNDS, figure, header, row
from tests.support.cluster import ROOT, clean_environment

SOLO = {"pool": "solo", "workers": 2}


def ours(**options):
    return "with_sagas", options


def dbos(**options):
    return "with_dbos", options


def restate(**options):
    return "with_restate", options


def throughput(bench):
    bench.compare(
        "Four empty steps",
        "Runs/s",
        {
            "`start_many`, prefork": ours(runs=8000, many=True),
            "`start()` from 256 threads, prefork": ours(runs=8000, threads=256),
            "`start_async()` from 256 coroutines, prefork": ours(runs=8000, callers=256),
            "`start()`, prefork": ours(runs=5000),
            "`start()`, not idempotent, two workers of 16 threads": ours(
                runs=3000, idempotent=False, pool="threads", concurrency=16, workers=2
            ),
            "`start()`, not idempotent, prefork": ours(runs=1500, idempotent=False),
            "Restate": restate(runs=8000),
            "Celery chain": ("celery_chain", {"runs": 1500, **SOLO}),
            "DBOS, queue": dbos(runs=1200, concurrency=16, processes=2),
            "DBOS, in process": dbos(runs=1200, direct=True, concurrency=4),
        },
    )


def latency(bench):
    idle = {"latency": True, "runs": 100}
    bench.compare(
        "One run on an idle system",
        "Median ms",
        {
            "celery-sagas, solo": ours(pool="solo", **idle),
            "celery-sagas, prefork": ours(**idle),
            "Restate": restate(**idle),
            "Celery chain": ("celery_chain", idle | {"pool": "solo"}),
            "DBOS, in process": dbos(direct=True, **idle),
        },
    )


def half_load(bench):
    rate = bench.once("with_restate", runs=8000)["value"] / 2
    steady = {"rate": rate, "runs": round(8 * rate)}
    bench.compare(
        f"{rate:.0f} runs a second, half of Restate's top rate",
        "p99 ms",
        {"celery-sagas, prefork": ours(**steady), "Restate": restate(**steady)},
    )


def waiting_steps(bench):
    waits = {"work": "io", "many": True, "idempotent": False, "runs": 6000, "warm_up": 1000}
    bench.compare(
        "Four steps of 50 ms, not idempotent",
        "Runs/s",
        {
            "`async def`, prefork, 400 in each process": ours(coroutines=400, **waits),
            "Two gevent workers of 300": ours(pool="gevent", concurrency=300, workers=2, **waits),
            "Two workers of 150 threads": ours(pool="threads", concurrency=150, workers=2, **waits),
            "Restate, 1,000 callers": restate(work="io", runs=6000, callers=1000),
            "DBOS, queue, 200 in flight": dbos(work="io", runs=1000, concurrency=100, processes=2),
        },
    )


def queue_per_step(bench):
    bench.compare(
        "A queue for each step",
        "Runs/s",
        {
            "celery-sagas": ours(work="queues", runs=3000),
            "celery-sagas, steps not idempotent": ours(work="queues", runs=800, idempotent=False),
            "DBOS": dbos(work="queues", runs=200, concurrency=64, result_poll=0.1),
        },
    )


def features(bench):
    bench.compare(
        "Four steps, prefork, `start()`",
        "Runs/s",
        {
            "completes (4 operations)": ours(runs=3000),
            "unwinds (7 operations)": ours(runs=3000, work="unwinds"),
            "in a Django transaction": ("in_a_request", {"framework": "django", "runs": 1500}),
            "in a Flask-SQLAlchemy transaction": (
                "in_a_request",
                {"framework": "flask", "runs": 1500},
            ),
            "as a flow": ours(runs=2000, work="flow"),
            "each with a lock of its own": ours(runs=1000, work="own_lock"),
            "all with one lock": ours(runs=300, work="one_lock"),
            "remote steps": ours(runs=2000, work="remote"),
            "Flower's events on": ours(runs=2000, events=True),
            "behind PgBouncer": ours(runs=2000, pgbouncer=True),
            "SQLite": ours(runs=1000, sqlite=True),
            "100 KB of input, and from each step": ours(runs=300, bytes=100_000),
            "a fan-out of 100 items": ours(runs=150, work="each", items=100, warm_up=5),
            "Restate: completes": restate(runs=3000),
            "Restate: unwinds": restate(runs=2000, work="unwinds"),
            "Restate: an object of its own": restate(runs=3000, work="own_lock"),
            "Restate: one object": restate(runs=300, work="one_lock"),
            "Restate: calls to a service": restate(runs=1000, work="remote"),
            "Restate: 100 KB": restate(runs=300, bytes=100_000, callers=32),
            "Restate: a fan-out": restate(runs=50, work="each", items=100, warm_up=5),
        },
    )


def interfaces(bench):
    sizes = [
        bench.once("each_interface", labels=["account"], bytes=size) for size in (200, 300_000)
    ]
    header("Ms with an input of 200 bytes / 300 KB", *sizes[0]["Python"])
    for name, verbs in sizes[0].items():
        row(name, *(" / ".join(figure(each[name][verb]) for each in sizes) for verb in verbs))


def many_workers(bench):
    header("Processes", "Runs/s", "Statements per run", "Waiting for a lock", "PostgreSQL CPU ms")
    with bench.configured(max_connections=300, shared_preload_libraries="pg_stat_statements"):
        for (idempotent, runs), count in product(((True, 15_000), (False, 4000)), (1, 4, 16, 64)):
            options = {"concurrency": count, "idempotent": idempotent, "runs": runs, "many": True}
            found = bench.once("many_workers", **options)
            cells = (found[name] for name in ("value", "statements", "waiting", "database"))
            row(f"{count}, {'' if idempotent else 'not '}idempotent", *cells)


def waiting(bench):
    header("Waiters", "Median lag, ms", "Longest", "Statements a second")
    for count in (50, 2000):
        found = bench.once("awaiting", runs=count)
        row(f"{count:,}", found["value"], found["worst"], found["statements"])


def soak(bench):
    """At half of the rate at which two cores start and finish runs one call at a time."""
    rate = round(bench.once("with_sagas", runs=5000)["value"] / 2)
    periods = bench.once("soak", rate=rate, minutes=20)["periods"]
    header(f"Minutes at {rate} runs a second", *periods[0])
    for number, each in enumerate(periods, 1):
        row(f"{2 * number - 2} to {2 * number}", *each.values())


def storage(bench):
    found = bench.once("stored_size", runs=10_000)
    print(f"\nA finished run keeps {found['value']:,.0f} bytes; its row has {found['row']:,.0f}")


def growth(bench):
    header("One run", "Seconds", "Log written, MB", "Rows stored, MB")
    for size, option in ((100, "steps"), (1000, "steps"), (1000, "items"), (10_000, "items")):
        work = "each" if option == "items" else "empty"
        rounds = [bench.once("one_long_run", work=work, **{option: size}) for _ in range(ROUNDS)]
        took, log, rows = (
            statistics.median(each[name] for each in rounds) for name in ("value", "log", "rows")
        )
        row(f"{size:,} {option}", took, log / 1e6, rows / 1e6)


def scale(bench):
    found = bench.once("asleep", work="timer", steps=1, runs=100_000, many=True, **SOLO)
    empty, asleep = figure(found["empty"]), figure(found["asleep"])
    print(f"\nA sweep: {empty} ms, and {asleep} ms with 100,000 runs asleep", flush=True)
    found = bench.once("at_scale", stored=1_000_000, runs=100_000, many=True, pool="solo")
    print({name: figure(value) for name, value in found.items()}, flush=True)


def operators(bench):
    found = bench.once("operator_queries", stored=1_000_000)
    print({f"{name}, ms": figure(value) for name, value in found.items()}, flush=True)


def processes(bench):
    for option in ({"fair_by": "account"}, {"priority": 1}):
        found = bench.once("behind_a_backlog", runs=100_000, many=True, **option)
        print(
            f"\nOne run behind 100,000 with {option}, ms:", {n: figure(v) for n, v in found.items()}
        )
    for rounds in (100, 1000):
        found = bench.once("one_long_run", work="rounds", steps=rounds)
        print(f"{rounds:,} rounds: {found['value']:.2f} s, {found['log'] / 1e6:.2f} MB of log")


def migration(bench):
    seconds = bench.once("migrating", stored=1_000_000, runs=100_000)["value"]
    print(f"\nMigrating a million runs, 100,000 of them with ready work: {figure(seconds)} s")


def tools(bench):
    with TemporaryDirectory() as folder:

        def run(*words):
            env = clean_environment() | {"SHOP_DATA": folder}
            command = [sys.executable, "-m", *words]
            return subprocess.run(
                command, cwd=ROOT, env=env, capture_output=True, text=True, check=True
            ).stdout

        run("sagas", "-A", "workers", "migrate")
        times = timeit.repeat(lambda: run("sagas", "-A", "workers", "list"), number=1, repeat=5)
        print(f"\n`sagas list`: {statistics.median(times):.2f} s")
        lines = run("tests.kit.explore_shop", "local").splitlines()
        print(f"`explore`, the order saga, two faults: {lines[0].partition(':')[0]} in {lines[-1]}")
