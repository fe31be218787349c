"""A saga on a real database, with runs that wait for each kind of input from outside."""

from decimal import Decimal
from itertools import count
from typing import Any
from unittest.mock import patch

from pydantic import BaseModel
from werkzeug.test import Client

from sagas import Accepted, Saga
from sagas.contrib.wsgi import dashboard
from tests.support.in_process import WorkerInProcess

TOKEN = "repair-token"


class Basket(BaseModel):
    key: str
    customer: str = "c-1"
    note: Any = None


class Receipt(BaseModel):
    ref: str
    amount: Decimal
    cents: int = 0


def _raise_again():
    raise


class Shop:
    def __init__(self, cluster, monkeypatch):
        self.cluster, self._numbers = cluster, count()
        self.saga = Saga("basket", input=Basket, key="key", labels=["customer"])

        @self.saga.step
        def charge(key: str) -> Receipt | Accepted:
            if key.startswith("parked"):
                raise ValueError
            return Accepted(within=3600)

        self.saga.signal("approved", Receipt)
        self.remote = Saga("billed", input=Basket, key="key")

        @self.remote.step(remote="billing.charge", queue="payments")
        def bill(key: str) -> Receipt: ...

        self._worker = WorkerInProcess(cluster, monkeypatch)
        self._client = Client(dashboard(cluster.app))

    def new_key(self, kind="new"):
        return f"{kind}-{next(self._numbers)}"

    def run(self, kind):
        """It is "parked" at its charge, or else waits for a reply to it."""
        run = self.saga.start({"key": self.new_key(kind)})
        self.work()
        assert run.status().steps["charge"].attempts == 1
        return run

    def work(self):
        self.cluster.engine.wake("celery", "sagas.basket.charge")
        self._worker.work()

    def receive(self, task, args):
        self.cluster.app.send_task(task, args, queue="celery")
        # Or an error in reading the message would be only the task's result.
        with patch("sagas.runtime.celery.internals.ExceptionInfo", _raise_again):
            self._worker.work()

    def ask(self, path, **request):
        method = "POST" if "data" in request else "GET"
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return self._client.open(path, method=method, headers=headers, **request)

    def stored(self):
        """It changes with any run, and with any pause."""
        runs = self.cluster.sql("SELECT count(*), sum(version) FROM sagas_runs")
        return runs, self.cluster.engine.store.limits.paused(self.cluster.engine.database.execute)
