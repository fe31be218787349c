"""One installation of the shop, for the recording and for the test."""

import json
import os
import sqlite3
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import kombu
import psycopg
from celery import Celery

import sagas
from tests.support.processes import Process, run_to_end
from tests.support.waiting import until
from tests.upgrade.provider import Provider
from tests.upgrade.shop import define
from tests.upgrade.values import described

ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).parent / "fixtures"
# The fixtures' secrets are encrypted under these.
SECRET_KEY = "dXBncmFkZS10ZXN0cy1vbmx5LXNlY3JldC1rZXktMDE="
SERVICE_KEY = "dXBncmFkZS10ZXN0cy1vbmx5LXNlcnZpY2Uta2V5LTE="
# How long the shop is down for the upgrade. Timeouts and short waits end meanwhile, while the
# hour of patience, a flow's deadline and `key_ttl` do not.
DOWNTIME = 600


class Installation:
    def __init__(self, folder, postgres, redis, path=(ROOT,)):
        """Without `postgres` it is on SQLite. Its processes import from `path`."""
        self.folder, self.redis, self.processes = folder, redis, []
        self.urls = {
            name: postgres.create_database() if postgres else f"sqlite:///{folder / name}.db"
            for name in ("shop", "service")
        }
        self.provider = Provider(folder / "provider.db")
        config = {
            "broker_url": redis.url,
            "saga_database_url": self.urls["shop"],
            "saga_secret_keys": [SECRET_KEY],
            "saga_service_keys": {"accounts": [SERVICE_KEY]},
            "saga_lease": 3,
            "saga_sweep_interval": 0.2,
        }
        inherited = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
        self.env = inherited | {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "TMPDIR": str(folder),
            "UPGRADE_CONFIG": json.dumps(config),
            "UPGRADE_PROVIDER": str(self.provider.path),
            "UPGRADE_BOOKS": self.urls["service"].replace("postgresql:", "postgresql+psycopg:"),
        }
        redis.client.flushall()
        self.app = Celery("shop", set_as_current=False)
        self.app.conf.update(config)
        sagas.install(self.app)
        self.sagas = define()

    def connect(self, name):
        url = self.urls[name]
        if url.startswith("sqlite"):
            return closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=60))
        return psycopg.connect(url, autocommit=True)

    def execute(self, name, script):
        with self.connect(name) as connection:
            getattr(connection, "executescript", connection.execute)(script)

    def entries(self):
        """Every request to the provider, and every business write."""
        found = self.provider.entries()
        for name in self.urls:
            with self.connect(name) as connection:
                cursor = connection.execute("SELECT * FROM entries")
                columns = [each[0] for each in cursor.description]
                found += [dict(zip(columns, row, strict=True)) for row in cursor]
        return found

    def cli(self, *arguments):
        command = [sys.executable, "-m", "sagas", "-A", "tests.upgrade.main", *arguments]
        result = run_to_end(command, cwd=self.folder, env=self.env)
        assert result.returncode == 0, result.stdout + result.stderr

    def start_workers(self, *pool):
        for name, queues in (("main", ()), ("service", ("-Q", "accounts"))):
            celery = (sys.executable, "-m", "celery", "-A", f"tests.upgrade.{name}")
            options = ("-n", f"{name}@shop", "-l", "info", "--without-mingle", "--without-gossip")
            command = (*celery, "worker", *options, *queues, *pool)
            log = self.folder / f"{name}.log"
            self.processes.append(Process(command, log, cwd=self.folder, env=self.env))
        until(lambda: all(each.said(" ready.") for each in self.processes))

    def kill_workers(self):
        for process in self.processes:
            process.kill()

    @contextmanager
    def listening(self):
        """Gives a function that waits for a lifecycle event of each of these runs of `watched`."""

        def events_of(*refs):
            events = {}
            while not events.keys() >= set(refs):
                event = queue.get(timeout=60).payload
                events[event["data"]["ref"]] = event
            return [events[ref] for ref in refs]

        with kombu.Connection(self.redis.url) as connection:
            exchange = kombu.Exchange("sagas.events", "topic")
            queue = connection.SimpleQueue(kombu.Queue("listener", exchange, "watched.*"))
            yield events_of

    def close(self):
        self.kill_workers()
        self.app.close()


def report(status, moment):
    """All that the documented `Status` tells, with times in seconds from `moment`."""

    def since(at):
        return round(at.timestamp() - moment, 3)

    def operation(each):
        # A wait that ends during the downtime is rightly no longer shown.
        waits = each.until and since(each.until) > 2 * DOWNTIME
        # 0.1.0 gave no time for an accepted step, and had a step that will never begin wait.
        waits = waits and each.state != "accepted"
        never_begun = each.state == "skipped" and status.failure and not each.idempotency_key
        # It had a step fail that was given up because its run unwinds.
        state = "failed" if each.state == "skipped" and each.reason else each.state
        return _filled(
            state="waiting" if never_begun else state,
            attempts=each.attempts,
            reason=each.reason,
            key=each.idempotency_key,
            compensation=each.compensation and operation(each.compensation),
            items=[operation(item) for item in each.items],
            child=each.child,
            until=waits and since(each.until),
        )

    return _filled(
        id=status.id,
        saga=status.saga,
        key=status.key,
        state=str(status.state),
        created_at=since(status.created_at),
        updated_at=since(status.updated_at),
        pruned=status.pruned,
        parent=status.parent,
        failure=status.failure and [status.failure.step, status.failure.reason],
        parked=[[each.operation, str(each.cause), each.reason] for each in status.parked],
        awaits=list(status.awaits),
        blocked_by=[each.run_id for each in status.blocked_by],
        paused=list(status.paused),
        events=[[each.name, each.id, each.causation_id] for each in status.events],
        results=described(dict(status.results)),
        steps={name: operation(each) for name, each in status.steps.items()},
        hooks={name: operation(each) for name, each in status.hooks.items()},
        history=[
            [since(e.at), e.event, e.operation, e.attempt, str(e.state), e.detail, e.by]
            for e in status.history
        ],
    )


def _filled(**fields):
    return {name: value for name, value in fields.items() if value}
