"""The servers and processes under test, on one machine or each on a host of its own."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count

import psycopg

from tests.chaos.network import Network
from tests.chaos.orders import OLD_SHAPES, SHAPES
from tests.chaos.servers import BROKERS, Postgres, Replica
from tests.support.cluster import ROOT, clean_environment
from tests.support.processes import Process, free_port
from tests.support.waiting import until

QUEUES = ("celery", "payments", "async")
APP, SERVICE = "tests.chaos.shop.app", "tests.chaos.shop.service"
# Each worker's app, pool, concurrency and queues. It also reads a queue of its own name.
WORKERS = {
    "prefork": (APP, "prefork", 2, QUEUES),
    "threads": (APP, "threads", 6, QUEUES),
    "gevent": (APP, "gevent", 6, QUEUES[:2]),  # it cannot run async handlers
    "solo": (APP, "solo", 1, QUEUES),
    "service1": (SERVICE, "threads", 4, ("service",)),
    "service2": (SERVICE, "prefork", 2, ("service",)),
}
ROLES = (*WORKERS, "beat", "web")
SETTINGS = {"saga_lease": 4, "saga_sweep_interval": 0.5}
STARTUP = 180  # seconds, on however busy a machine
_UNFINISHED = "SELECT count(*) FROM sagas_runs WHERE state IN ('started','pending','compensating')"


@dataclass
class Release:
    library: object = ROOT  # the folder that has `sagas`
    version: int = 1  # of the user's code
    shapes: list = field(default_factory=lambda: list(SHAPES))
    settings: dict = field(default_factory=lambda: SETTINGS | {"saga_async_concurrency": 20})


def first_release(folder):
    """Release 0.1.0, out of this repository's history. None if that lacks it."""
    archive = subprocess.run(["git", "archive", "7b8a90f", "sagas"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        print(f"The upgrade is skipped, since it needs a full clone: {archive.stderr.decode()}")
        return None
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return Release(folder, shapes=list(OLD_SHAPES), settings=SETTINGS)


class Deployment(ExitStack):
    def __init__(self, folder, network):
        super().__init__()
        self.folder, self.network, self.release = folder, network, Release()
        self.processes, self.provider = {}, None
        self.outages = []  # from when until when no run could be expected to move
        self.web = (network.host("web").address, free_port())
        self._numbers, self._watching = count(1), None

    @property
    def shapes(self):
        return self.release.shapes

    def start_servers(self, broker):
        host, kind = self.network.host, BROKERS[broker]
        self.database = self.enter_context(Postgres(host("database1")))
        self.broker = self.enter_context(kind(host("broker1")))
        self.databases, self.brokers = [self.database], [self.broker]
        if isinstance(self.network, Network):
            self.databases.append(self.enter_context(Replica(host("database2"), self.database)))
            self.databases[1].become_synchronous()
            self.brokers.append(self.enter_context(kind(host("broker2"))))
        self.database.sql("CREATE TABLE entries (ref text, effect text, at double precision)")

    def settings(self, role):
        celery = {"broker_url": ";".join(each.url for each in self.brokers)}
        if not role.startswith("service"):
            # Release 0.1.0 cannot read a list of hosts.
            databases = self.databases if self.release.library == ROOT else [self.database]
            url = f"postgresql://sagas@{','.join(each.address for each in databases)}/postgres"
            celery |= self.release.settings | {"saga_database_url": url}
        addresses = {"provider": self.provider, "web": self.web}
        return json.dumps({"celery": celery, "version": self.release.version, **addresses})

    def start(self, *roles):
        for role in roles:
            self.processes[role] = self._spawn(role, *self._command(role))
        for role in roles:
            ready = "beat: Starting" if role == "beat" else " ready."
            until(lambda: self.processes[role].said(ready), STARTUP)  # noqa: B023

    def stop(self, *roles):
        """With SIGTERM, and lets them finish."""
        stopping = [self.processes.pop(role) for role in roles]
        for process in stopping:
            process.popen.terminate()
        until(lambda: not any(each.alive for each in stopping), STARTUP)

    def cli(self, *arguments):
        process = self._spawn("driver", "sagas", "-A", APP, *arguments)
        assert process.popen.wait(STARTUP) == 0, process.output
        return process.output

    @contextmanager
    def outage(self):
        began = time.time()
        yield
        self.outages.append((began, time.time()))

    def unfinished(self):
        """How many runs are not at rest, or None while the database is away."""
        try:
            if (connection := self._watching) is None:
                connection = self._watching = psycopg.connect(self.database.url(), autocommit=True)
            return connection.execute(_UNFINISHED).fetchone()[0]
        except psycopg.Error:
            self._watching = None
            return None

    def _command(self, role):
        if role == "web":
            return ("tests.chaos.shop.web",)
        if role == "beat":
            return ("celery", "-A", APP, "beat", "-l", "info", "-s", f"beat{next(self._numbers)}")
        app, pool, concurrency, queues = WORKERS[role]
        options = ("-P", pool, "-c", concurrency, "-Q", ",".join([*queues, role]), "-l", "info")
        name = f"{role}@{next(self._numbers)}"
        return ("celery", "-A", app, "worker", "-n", name, "--without-mingle", *options)

    def _spawn(self, role, *arguments):
        host = self.network.host(role)
        home = self.folder / host.name  # so that hosts do not share journals
        home.mkdir(exist_ok=True)
        env = clean_environment() | {"CHAOS": self.settings(role), "TMPDIR": str(home)}
        env["PYTHONPATH"] = f"{self.release.library}:{ROOT}"
        log = self.folder / f"{role}-{next(self._numbers)}.log"
        with host.entered():
            process = Process([sys.executable, "-m", *arguments], log, cwd=home, env=env)
        self.callback(process.kill)
        return process
