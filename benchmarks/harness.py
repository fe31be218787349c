"""Runs contestants in alternating rounds on one PostgreSQL and one Redis."""

import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psycopg

from tests.support.cluster import ROOT, clean_environment
from tests.support.processes import free_port
from tests.support.servers import PgBouncer

ROUNDS = int(os.environ.get("ROUNDS", 3))
PEERS = ROOT / ".venv/peers/bin/python"


class Bench:
    def __init__(self, postgres, redis):
        self.postgres, self.redis = postgres, redis

    def once(self, program, **options):
        """On a fresh database and an empty broker."""
        self.redis.flush(())
        places = {
            "database": self.postgres.create_database(),
            "broker": self.redis.url,
            "ports": [free_port() for _ in range(4)],
        }
        url = places["database"]
        if options.pop("sqlite", False):
            places["database"] = f"sqlite:///{self.redis.folder}/{url.rpartition('/')[2]}.sqlite3"
        stack = ExitStack()
        if options.pop("pgbouncer", False):
            places["database"] = stack.enter_context(PgBouncer(self.postgres)).in_front_of(url)
        python = PEERS if program in ("with_dbos", "with_restate") else sys.executable
        env = clean_environment() | {"BENCH": json.dumps(places | options)}
        with stack:
            command = [python, "-m", f"benchmarks.contestants.{program}"]
            output = subprocess.check_output(command, cwd=ROOT, env=env)
        self.postgres.drop_database(url)
        return json.loads(output.splitlines()[-1])

    @contextmanager
    def configured(self, **settings):
        """PostgreSQL, with settings that need a restart."""

        def alter(*changes):
            with psycopg.connect(self.postgres.url(), autocommit=True) as connection:
                for change in changes:
                    connection.execute(f"ALTER SYSTEM {change}")
            self.postgres.stop()
            self.postgres.start()

        alter(*(f"SET {name} = '{value}'" for name, value in settings.items()))
        yield
        alter("RESET ALL")

    def compare(self, title, unit, contestants):
        results = {name: [] for name in contestants}
        for _ in range(ROUNDS):
            for name, (program, options) in contestants.items():
                results[name].append(self.once(program, **options))
        header(title, unit, "Range", "CPU ms", "Of it PostgreSQL")
        for name, rounds in results.items():
            value, cpu, database = (
                statistics.median(each[part] for each in rounds)
                for part in ("value", "cpu", "database")
            )
            spread = " to ".join(
                figure(end(each["value"] for each in rounds)) for end in (min, max)
            )
            row(name, value, spread, cpu, database or "")


def header(*titles):
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def row(*cells):
    texts = (each if isinstance(each, str) else figure(each) for each in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def figure(value):
    return f"{value:,.0f}" if value >= 30 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"
