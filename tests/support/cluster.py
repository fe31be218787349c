"""A database, a broker, a provider, and the processes that a test starts on them."""

import json
import os
import re
import sys
from itertools import count
from pathlib import Path

from celery import Celery
from cryptography.fernet import Fernet
from sqlalchemy import text

import sagas
from sagas.runtime import registry
from tests.apps.orders import define_all
from tests.support.processes import Process, run_to_end
from tests.support.provider import Provider
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
QUEUES = ("celery", "inventory", "payments", "shipping")
SHIPPED = ["reserve", "charge", "ship", "confirm"]
REFUNDED = ["reserve", "charge", "refund", "release"]
# The lease is long enough that a busy machine does not make a live worker look dead.
QUICK = {"saga_lease": 3, "saga_sweep_interval": 0.2}


class Cluster:
    """Without a database or a broker, it uses the embedded one."""

    def __init__(self, folder, database_url=None, broker=None, migrate=True, **config):
        self.folder, self.broker, self.provider = folder, broker, Provider()
        self.processes, self._numbers = [], count(1)
        self.config = {
            "saga_database_url": database_url,
            "broker_url": broker and broker.url,
            "saga_secret_keys": [Fernet.generate_key().decode()],
            **QUICK,
        }
        self.engine, self.module, self.environment = None, "tests.apps.main", {}
        if broker:
            broker.flush(QUEUES)
        self.configure(**config)
        if migrate:
            self.engine.migrate()

    def configure(self, **config):
        """For this process now, and for those that start from here on."""
        if self.engine:
            self.engine.database.close()
        merged = self.config | config
        self.config = {name: value for name, value in merged.items() if value is not None}
        self.app = Celery("tests", set_as_current=False)
        self.app.conf.update(self.config)
        sagas.install(self.app, embedded=self.folder / "embedded")
        self.engine, self.sagas = registry.current(), define_all()

    def start(self, saga, order_id="o-1", **fields):
        return self.sagas[saga].start({"order_id": order_id, **fields})

    def run(self, run_id):
        return sagas.Run(self.engine, run_id)

    def worker(self, *options, pool="prefork", concurrency=2, ready=True, **env):
        name = f"worker{next(self._numbers)}"
        options = ("-n", name, "-P", pool, "-c", concurrency, "--without-mingle", *options)
        worker = self.celery("worker", "-l", "info", *options, **env)
        if ready:
            until(lambda: worker.said(" ready."))
        return worker

    def beat(self):
        beat = self.celery("beat", "-l", "info", "-s", self.folder / f"beat{next(self._numbers)}")
        until(lambda: beat.said("beat: Starting"))
        return beat

    def celery(self, *arguments, **env):
        return self.spawn("celery", *arguments, **env)

    def spawn(self, program, *arguments, **env):
        return self.background(program, "-A", self.module, *arguments, **env)

    def background(self, program, *arguments, **env):
        log = self.folder / f"{program}{next(self._numbers)}.log"
        command = [sys.executable, "-m", program, *arguments]
        process = Process(command, log, cwd=ROOT, env=self.env(**env))
        self.processes.append(process)
        return process

    def cli(self, *arguments, input=""):
        return self._finish(("sagas", "-A", self.module, *arguments), self.env(), input)

    def python(self, *arguments, fails=False, **env):
        """Runs a module to its end, and returns all that it printed."""
        result = self._finish(arguments, self.env(**env))
        assert bool(result.returncode) == fails, result.stdout + result.stderr
        return result.stdout + result.stderr

    def shop_settings(self):
        """The environment that `celeryconfig.py` reads, without a database."""
        return {
            "CELERY_BROKER_URL": self.config["broker_url"],
            "SAGA_SECRET_KEYS": self.config["saga_secret_keys"][0],
            "SHOP_DATA": str(self.folder),
            **{name.upper(): str(value) for name, value in QUICK.items()},
        }

    def env(self, **more):
        return clean_environment() | {
            "TEST_CONFIG": json.dumps(self.config),
            "TEST_EMBEDDED": str(self.folder / "embedded"),
            "TEST_PROVIDER": self.provider.url,
            "FLASK_SKIP_DOTENV": "1",
            "TMPDIR": str(self.folder),
            **self.environment,
            **more,
        }

    def sql(self, statement):
        return self.engine.database.execute(text(statement), {})

    def waiting(self):
        """The ids of ready work, and of what the outbox has yet to pass on."""
        rows = self.sql("SELECT id FROM sagas_work UNION ALL SELECT id FROM sagas_outbox")
        return [id for (id,) in rows]

    def backlog(self, queue="celery"):
        with self.app.connection_for_write() as connection:
            bound = self.app.amqp.queues[queue](connection.default_channel)
            return bound.queue_declare().message_count

    def swept_again(self, times=2):
        """Waits for whole sweeps, which is how a test sees that the engine leaves a run alone."""
        seen = set()

        def enough():
            seen.update(row[0] for row in self.sql("SELECT finished_at FROM sagas_sweeper"))
            return len(seen) > times

        until(enough)

    def close(self):
        for process in self.processes:
            process.kill()
            said = re.sub(r"(?m)^ +(\. |\x27)sagas\..*\n", "", process.output)
            print(f"--- {process.log.name}\n{said[-6000:]}")
        # Its threads outlive the test, and must not meet the sagas that the next is defining.
        self.engine.sagas = dict(self.engine.sagas)
        self.provider.close()
        self.engine.database.close()

    def _finish(self, arguments, env, input=""):
        return run_to_end([sys.executable, "-m", *arguments], input, cwd=ROOT, env=env)


def clean_environment():
    """Nothing in it can point a test at a real server."""
    ours = ("CELERY_", "SAGA_", "SHOP_", "DATABASE_URL", "DJANGO_", "FLASK_")
    ours += ("PYTHONDONTWRITEBYTECODE",)  # hundreds of processes would each compile the project
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


def events(run, operation=None):
    history = run.status().history
    return [each.event for each in history if operation in (None, each.operation)]


def reaches(run, state):
    """Unlike `wait`, it waits through the other resting states."""
    return until(lambda: (status := run.status()).state == state and status)
