import json
from unittest.mock import patch

import pytest
from cryptography.fernet import Fernet

from sagas.runtime import registry
from tests.apps.across import definitions, tampering
from tests.support.cluster import Cluster

THREADS = {"pool": "threads", "concurrency": 16}


class Services(Cluster):
    def configure(self, **config):
        keys = self.config.get("saga_service_keys", {"billing": [Fernet.generate_key().decode()]})
        super().configure(**{"saga_service_keys": keys} | config)
        self.module, self.sagas = "tests.apps.across.main", definitions.define()

    def service(
        self, *queues, url=None, keys=True, pool="threads", concurrency=16, options=(), **env
    ):
        """Participants, with the broker's address and nothing else of the saga's settings."""
        config = {"broker_url": url or self.broker.url}
        if keys:
            config["saga_service_keys"] = self.config["saga_service_keys"]
        env |= {"TEST_SERVICE": json.dumps(config), "TEST_CONFIG": "", "TEST_EMBEDDED": ""}
        queues = ",".join(queues or ("inventory", "payments", "shipping"))
        module, self.module = self.module, "tests.apps.across.service"
        try:
            return self.worker("-Q", queues, *options, pool=pool, concurrency=concurrency, **env)
        finally:
            self.module = module

    def subscribers(self, *services, **options):
        return self.worker(TEST_SUBSCRIBERS=" ".join(services), **THREADS | options)

    def start_tampered(self, saga, order_id, message, fault):
        with self.engine.database.transaction() as connection:
            run = self.sagas[saga].start({"order_id": order_id}, connection)
            tampering.rule(self.folder, run.id).write_text(f"{message} {fault}")
        return run

    def untouched_rules(self):
        return [path.read_text() for path in self.folder.glob("tamper-*")]


@pytest.fixture
def make_services(make_cluster, monkeypatch, tmp_path):
    tampering.install(tmp_path, monkeypatch.setattr)
    with patch.dict(registry.sagas, clear=True):
        yield lambda *arguments, **options: make_cluster(*arguments, kind=Services, **options)


@pytest.fixture
def cluster(make_services):
    return make_services()


@pytest.fixture(params=["redis", "rabbitmq"])
def on_each_broker(make_services, request):
    return make_services(broker=request.param)
