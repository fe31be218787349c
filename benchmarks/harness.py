"""Runs contestants in alternating rounds on one PostgreSQL and one Redis."""

import json
import os
import statistics
import subprocess
import sys

from tests.support.cluster import ROOT, clean_environment
from tests.support.processes import free_port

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
        python = PEERS if program in ("with_dbos", "with_restate") else sys.executable
        env = clean_environment() | {"BENCH": json.dumps(places | options)}
        output = subprocess.check_output(
            [python, "-m", f"benchmarks.contestants.{program}"], cwd=ROOT, env=env
        )
        self.postgres.drop_database(url)
        return json.loads(output.splitlines()[-1])

    def compare(self, title, unit, contestants):
        """Prints a table, and returns each contestant's median."""
        results = {name: [] for name in contestants}
        for _ in range(ROUNDS):
            for name, (program, options) in contestants.items():
                results[name].append(self.once(program, **options))
        print(f"\n| {title} | {unit} | Range | CPU ms each |\n|---|---|---|---|")
        medians = {}
        for name, rounds in results.items():
            values = [each["value"] for each in rounds]
            medians[name], cpu = (
                statistics.median(values),
                statistics.median(each["cpu"] for each in rounds),
            )
            spread = f"{figure(min(values))} to {figure(max(values))}"
            print(f"| {name} | {figure(medians[name])} | {spread} | {figure(cpu)} |", flush=True)
        return medians


def figure(value):
    return f"{value:,.0f}" if value >= 30 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"
