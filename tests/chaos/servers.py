"""The tests' servers, each on a host and at its address."""

import psycopg

from tests.support import servers
from tests.support.servers import binary
from tests.support.waiting import until


class _OnHost:
    def __init__(self, host):
        super().__init__()
        self.host, self.address = host, f"{host.address}:{self.port}"

    def spawn(self, *command, **options):
        with self.host.entered():
            return super().spawn(*command, **options)


class Postgres(_OnHost, servers.Postgres):
    def prepare(self):
        super().prepare()
        with (self.folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet trust\nhost replication all samenet trust\n")

    def launch(self):
        options = ("-h", self.host.address, "-p", self.port, "-k", "", "-N", 300)
        return self.spawn(binary("postgres", "postgresql"), "-D", "data", *options)

    def url(self, database="postgres"):
        return f"postgresql://sagas@{self.address}/{database}"

    def sql(self, *statements):
        with psycopg.connect(self.url(), autocommit=True, connect_timeout=30) as connection:
            cursors = [connection.execute(each) for each in statements]
            return cursors[-1].fetchall() if cursors[-1].description else None


class Replica(Postgres):
    def __init__(self, host, primary):
        super().__init__(host)
        self._primary = primary

    def prepare(self):
        options = ("-D", "data", "-R", "-c", "fast", "--no-sync", "-d", self._primary.url())
        process = self.spawn(binary("pg_basebackup", "postgresql"), *options)
        assert process.popen.wait(120) == 0, process.output

    def become_synchronous(self):
        setting = "ALTER SYSTEM SET synchronous_standby_names = '*'"
        self._primary.sql(setting, "SELECT pg_reload_conf()")
        state = "SELECT sync_state FROM pg_stat_replication"
        until(lambda: self._primary.sql(state) == [("sync",)])

    def promote(self):
        assert self.sql("SELECT pg_promote()") == [(True,)]


class Redis(_OnHost, servers.Redis):
    def launch(self):
        options = ("--bind", self.host.address, "--port", self.port, "--protected-mode", "no")
        return self.spawn(binary("redis-server", "redis-server"), *options, "--save", "")

    @property
    def url(self):
        return f"redis://{self.address}/0"


class RabbitMQ(_OnHost, servers.RabbitMQ):
    def prepare(self):
        super().prepare()
        path = self.folder / "rabbitmq.conf"
        settings = path.read_text().replace(f"127.0.0.1:{self.port}", self.address)
        path.write_text(f"{settings}loopback_users = none\n")

    @property
    def url(self):
        return f"amqp://guest:guest@{self.address}//"


BROKERS = {"redis": Redis, "rabbitmq": RabbitMQ}
