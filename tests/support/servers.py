"""Real servers, started from installed binaries on free loopback ports."""

import os
import pwd
import shutil
import signal
import socket
import tempfile
from glob import glob
from pathlib import Path
from secrets import token_hex

import kombu.exceptions
import psycopg
import pytest
import redis

from tests.support.processes import Process, free_port
from tests.support.waiting import until

_FOLDERS = ["/usr/lib/rabbitmq/bin", *sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True)]


def binary(name, package):
    path = os.pathsep.join([*_FOLDERS, os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or pytest.skip(f"needs {name}: install {package}")


class Server:
    process = None

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="sagas-test-"))
        self.user = {}
        if os.geteuid() == 0:  # PostgreSQL and PgBouncer refuse to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self.user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def prepare(self):
        pass

    def spawn(self, *command, env=None):
        env = {"PATH": "/usr/bin:/bin:" + os.environ["PATH"], "HOME": self.folder, **(env or {})}
        env = {name: str(value) for name, value in env.items()}
        return Process(command, self.folder / "log", cwd=self.folder, env=env, **self.user)

    def start(self):
        if self.process:
            self.process.send(signal.SIGCONT)
            return
        self.process = self.launch()

        def answers():
            assert self.process.alive, self.process.output
            try:
                self.ping()
            except (OSError, psycopg.Error, redis.RedisError, kombu.exceptions.KombuError):
                return False
            return True

        until(answers, timeout=120)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process = None

    def freeze(self):
        self.process.send(signal.SIGSTOP)


class Postgres(Server):
    settings = ()

    def prepare(self):
        initdb = binary("initdb", "postgresql")
        options = ("-U", "sagas", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        process = self.spawn(initdb, "-D", "data", *options)
        assert process.popen.wait() == 0, process.output

    def launch(self):
        postgres = binary("postgres", "postgresql")
        address = ("-h", "127.0.0.1", "-p", self.port, "-k", "")
        return self.spawn(postgres, "-D", "data", *address, *self.settings)

    def stop(self):
        """As a crash: the next start recovers from the log."""
        if self.process:
            self.process.stop(signal.SIGQUIT)
        super().stop()

    def url(self, database="postgres"):
        return f"postgresql://sagas@127.0.0.1:{self.port}/{database}"

    def ping(self):
        psycopg.connect(self.url()).close()

    def create_database(self, copy_of=None):
        name = f"test_{token_hex(6)}"
        template = copy_of.rpartition("/")[2] if copy_of else "template1"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            # From PostgreSQL 15 on, the default also logs every page, which takes twice as long.
            how = "STRATEGY FILE_COPY" if connection.info.server_version >= 150_000 else ""
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template} {how}")
        return self.url(name)

    def drop_database(self, url):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


class ScratchPostgres(Postgres):
    """Its commits outlive a crash of the server, but not of the machine, which no test causes."""

    # Autovacuum would visit the database of every earlier test once a minute.
    settings = ("--fsync=off", "--full_page_writes=off", "--autovacuum_naptime=1d")


class PgBouncer(Server):
    def __init__(self, postgres):
        super().__init__()
        self.postgres = postgres

    def launch(self):
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port} user=sagas\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
        )
        return self.spawn(binary("pgbouncer", "pgbouncer"), "pgbouncer.ini")

    def in_front_of(self, url):
        return url.replace(f":{self.postgres.port}/", f":{self.port}/")

    def ping(self):
        psycopg.connect(self.in_front_of(self.postgres.url())).close()


class Nginx(Server):
    """Passes on what is under `prefix` to a port, with the path as it was sent."""

    def __init__(self, prefix, upstream, strips=False):
        super().__init__()
        self.prefix, self.upstream, self.strips = prefix, upstream, strips

    def launch(self):
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (self.folder / "nginx.conf").write_text(f"""
            daemon off; pid nginx.pid; events {{}}
            http {{
                access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                map $request_uri $stripped {{ ~^{self.prefix}(/.*)$ $1; }}
                server {{
                    listen 127.0.0.1:{self.port};
                    location {self.prefix}/ {{
                        proxy_pass http://127.0.0.1:{self.upstream}{"$stripped" * self.strips};
                        proxy_set_header Host $http_host;
                        proxy_set_header X-Forwarded-Proto $scheme;
                    }}
                    location / {{ return 404; }}
                }}
            }}
        """)
        nginx = binary("nginx", "nginx")
        return self.spawn(nginx, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr")

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port)).close()


class Redis(Server):
    def launch(self):
        server = binary("redis-server", "redis-server")
        return self.spawn(server, "--bind", "127.0.0.1", "--port", self.port, "--save", "")

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    @property
    def client(self):
        return redis.Redis.from_url(self.url)

    def ping(self):
        self.client.ping()

    def flush(self, queues):
        self.client.flushall()


class RabbitMQ(Server):
    mapper = None

    def prepare(self):
        binary("rabbitmq-server", "rabbitmq-server")
        # Its own port mapper, or Erlang would use or leave behind one on the standard port.
        self.mapper_port = free_port()
        epmd = binary("epmd", "rabbitmq-server")
        self.mapper = self.spawn(epmd, "-address", "127.0.0.1", "-port", self.mapper_port)
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
        )

    def launch(self):
        env = {
            "ERL_EPMD_PORT": self.mapper_port,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONF_ENV_FILE": self.folder / "none",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "logs",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_ALLOW_INPUT": "true",  # no wrapper shell: the server stays in our group
        }
        return self.spawn(binary("rabbitmq-server", "rabbitmq-server"), "-noinput", env=env)

    def __exit__(self, *_):
        if self.mapper:
            self.mapper.kill()
        super().__exit__()

    @property
    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}//"

    def ping(self):
        with kombu.Connection(self.url) as connection:
            connection.connect()

    def flush(self, queues):
        with kombu.Connection(self.url) as connection:
            for name in queues:
                queue = kombu.Queue(name, channel=connection.default_channel)
                queue.queue_declare()
                queue.purge()
