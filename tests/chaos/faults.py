"""What goes wrong. Each fault returns once it is over, or has been made permanent."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace

from tests.chaos.deployment import QUEUES, ROLES, WORKERS, Release

SHORTEST, LONGEST = 1, 7  # seconds of a freeze or a partition; the lease is in between


class MachineFaults:
    REPEATED = ("kill", "kill", "kill_pool_process", "freeze", "freeze")
    REPEATED += ("flush_broker", "restart_broker", "crash_database")
    ONCE = ()

    def __init__(self, deployment, random):
        self._deployment, self._random = deployment, random

    def schedule(self, passes):
        """Each pass has every repeated fault, and the others fall anywhere."""
        random = self._random
        faults = [
            e for _ in range(passes) for e in random.sample(self.REPEATED, len(self.REPEATED))
        ]
        for fault in self.ONCE:
            faults.insert(random.randrange(len(faults)), fault)
        return faults

    def kill(self):
        role = self._random.choice(ROLES)
        self._deployment.processes[role].kill()
        self._deployment.start(role)
        return role

    def kill_pool_process(self):
        role = self._random.choice([role for role in WORKERS if "prefork" in WORKERS[role]])
        parent = str(self._deployment.processes[role].popen.pid)
        listing = subprocess.run(["ps", "-o", "pid=", "--ppid", parent], capture_output=True)
        for child in listing.stdout.split()[:1]:
            with suppress(ProcessLookupError):
                os.kill(int(child), signal.SIGKILL)
        return role

    def freeze(self):
        process = self._deployment.processes[role := self._random.choice(ROLES)]
        process.send(signal.SIGSTOP)
        self._let_it_last()
        process.send(signal.SIGCONT)
        return role

    def flush_broker(self):
        self._deployment.broker.flush([*QUEUES, "service", "sagas.inbox.remote"])

    def restart_broker(self):
        self._restart(self._deployment.broker)

    def crash_database(self):
        self._restart(self._deployment.database)

    def _restart(self, server):
        with self._deployment.outage():
            server.stop()
            time.sleep(SHORTEST)
            server.start()

    def _let_it_last(self):
        time.sleep(self._random.uniform(SHORTEST, LONGEST))


class ClusterFaults(MachineFaults):
    REPEATED = ("partition", "one_way_loss", "silence_database", "silence_broker")
    REPEATED += ("kill", "restart_broker")
    ONCE = ("freeze_for_good", "database_failover", "broker_failover", "rolling_deploy")

    def partition(self):
        role, host, peer = self._link()
        if self._random.random() < 0.5:
            self._drop_for_a_while(f"ip saddr {host.address}", f"ip daddr {host.address}")
            return f"{role} from all"
        self._drop_for_a_while(_packets(host, peer), _packets(peer, host))
        return f"{role} from {peer.name}"

    def one_way_loss(self):
        _, *ends = self._link()
        sender, receiver = self._random.sample(ends, 2)
        self._drop_for_a_while(_packets(sender, receiver))
        return f"{sender.name} to {receiver.name}"

    def silence_database(self):
        roles = [role for role in ROLES if not role.startswith("service")]
        return self._silence(self._random.sample(roles, 3), self._deployment.database.host)

    def silence_broker(self):
        return self._silence(self._random.sample(ROLES, 3), self._deployment.broker.host)

    def freeze_for_good(self):
        """Its connections stay open, with whatever they hold. Another takes its place."""
        role = self._random.choice(list(WORKERS))
        self._deployment.processes[role].send(signal.SIGSTOP)
        self._deployment.start(role)
        return role

    def database_failover(self):
        deployment = self._deployment
        primary, replica = deployment.databases
        with deployment.outage():
            self._cut_off(primary.host)
            replica.promote()
            deployment.database = replica
        primary.stop()

    def broker_failover(self):
        """The second broker has none of the first one's messages."""
        first, self._deployment.broker = self._deployment.brokers
        self._cut_off(first.host)
        first.stop()

    def rolling_deploy(self):
        """The web process is among the first, so that new runs meet old workers."""
        deployment = self._deployment
        deployment.release = replace(deployment.release, version=2)
        for role in ("threads", "web", "prefork", "gevent", "solo"):
            deployment.stop(role)
            deployment.start(role)

    def upgrade(self):
        """The changelog's steps from release 0.1.0."""
        deployment = self._deployment
        assert str(deployment.release.library) in deployment.processes["web"].output
        with deployment.outage():
            deployment.stop(*deployment.processes)
            in_flight = deployment.unfinished()
            assert in_flight, "no run was in flight"
            deployment.release = Release()
            deployment.cli("migrate")
            deployment.start(*(role for role in WORKERS if role.startswith("service")))
            deployment.start(
                *(role for role in ROLES if role not in (*deployment.processes, "web"))
            )
        deployment.start("web")
        return f"with {in_flight} runs in flight"

    def _link(self):
        deployment, role = self._deployment, self._random.choice(ROLES)
        peer = self._random.choice([deployment.database, deployment.broker])
        peer = deployment.broker if role.startswith("service") else peer
        return role, deployment.network.host(role), peer.host

    def _drop_for_a_while(self, *matches):
        table = self._deployment.network.drop(*matches)
        self._let_it_last()
        self._deployment.network.heal(table)

    def _silence(self, roles, server):
        """As when a firewall forgets them: today's connections never answer, and new ones do."""
        network = self._deployment.network
        for host in map(network.host, roles):
            if ports := ", ".join(host.ports_connected_to(server)):
                network.drop(
                    f"{_packets(host, server)} tcp sport {{ {ports} }}",
                    f"{_packets(server, host)} tcp dport {{ {ports} }}",
                )
        return ", ".join(roles)

    def _cut_off(self, host):
        """For good, from all but the driver."""
        driver = self._deployment.network.host("driver").address
        self._deployment.network.drop(
            f"ip saddr {host.address} ip daddr != {driver}",
            f"ip daddr {host.address} ip saddr != {driver}",
        )


def _packets(sender, receiver):
    return f"ip saddr {sender.address} ip daddr {receiver.address}"
