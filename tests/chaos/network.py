"""Hosts as network namespaces on one bridge. None has a route to the machine's own network."""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from secrets import token_hex

_CLONE_NEWNET = 0x40000000
_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])


class Unsupported(Exception):
    pass


def _run(program, *arguments, input=None):
    if not (path := shutil.which(program, path=_PATH)):
        raise Unsupported(f"{program} is missing: install iproute2 and nftables")
    # In a session of its own, so that Ctrl-C does not end it halfway.
    options = {"capture_output": True, "text": True, "timeout": 60, "start_new_session": True}
    result = subprocess.run([path, *arguments], input=input, **options)
    if result.returncode:
        raise OSError(f"{program} {' '.join(arguments)}: {result.stderr.strip()}")
    return result.stdout


def _set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


class Loopback:
    """Stands for the network, and for each of its hosts, when all is on one machine."""

    name, address, entered = "machine", "127.0.0.1", nullcontext

    def host(self, name):
        return self


class Host:
    def __init__(self, name, namespace, address):
        self.name, self.namespace, self.address = name, namespace, address

    @contextmanager
    def entered(self):
        """For this thread, and for the sockets, threads and processes that it makes meanwhile."""
        with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{self.namespace}") as other:
            _set_namespace(other)
            try:
                yield
            finally:
                _set_namespace(own)

    def run(self, *command, input=None):
        with self.entered():
            return _run(*command, input=input)

    def ports_connected_to(self, other):
        lines = self.run("ss", "-Htn", "state", "established", "dst", other.address).splitlines()
        return [line.split()[2].rpartition(":")[2] for line in lines]


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self._prefix, self._hosts, self._tables = f"sagas-{token_hex(4)}", {}, count()

    def __enter__(self):
        try:
            self._switch = self._add_namespace("switch", None)
            self._switch.run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
            self.heal(self.drop(f"ip saddr {self.host('driver').address}"))
        except BaseException as error:
            self.close()
            raise Unsupported(str(error)) if isinstance(error, OSError) else error from None
        return self

    def host(self, name):
        if name not in self._hosts:
            number = len(self._hosts) + 1
            host = self._hosts[name] = self._add_namespace(name, f"192.0.2.{number}")
            peer = f"peer name eth0 netns {host.namespace}"
            link = f"link add name port{number} up master switch type veth {peer}"
            self._switch.run("ip", *link.split())
            commands = f"address add {host.address}/24 dev eth0\nlink set eth0 up\nlink set lo up"
            host.run("ip", "-batch", "-", input=commands)
        return self._hosts[name]

    def drop(self, *matches):
        """The bridge drops these packets, and tells neither end. Returns what to `heal`."""
        table, rules = f"fault{next(self._tables)}", "".join(f"{each} drop\n" for each in matches)
        chain = f"chain lose {{\ntype filter hook forward priority 0\n{rules}}}"
        self._switch.run("nft", "-f", "-", input=f"table bridge {table} {{\n{chain}\n}}\n")
        return table

    def heal(self, table):
        self._switch.run("nft", "delete", "table", "bridge", table)

    def _add_namespace(self, name, address):
        host = Host(name, f"{self._prefix}-{name}", address)
        self.callback(self._remove, host.namespace)
        _run("ip", "netns", "add", host.namespace)
        return host

    def _remove(self, namespace):
        if os.path.exists(f"/run/netns/{namespace}"):
            _run("ip", "netns", "delete", namespace)
