"""Child processes, each in a group of its own so that its pool ends with it."""

import os
import signal
import socket
import subprocess
from contextlib import suppress
from itertools import count
from tempfile import TemporaryFile

from tests.support.forkserver import popen

# Below the range from which the system gives out ports, so that a restarted server finds its
# own still free, and a separate block for each pytest worker.
_BLOCK = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8
_ports = count(os.getpid() * 37)


def free_port():
    for _ in range(1000):
        port = 16000 + _BLOCK * 1000 + next(_ports) % 1000
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no free port")


def run_to_end(command, input="", timeout=150, merge_output=False, **options):
    """Like `subprocess.run`, with the output captured as text."""
    with TemporaryFile("w+") as stdin, TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        stdin.write(input)
        stdin.seek(0)
        process = popen(command, stdin, stdout, stdout if merge_output else stderr, **options)
        try:
            process.wait(timeout)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, process.wait(), stdout.read(), stderr.read())


class Process:
    def __init__(self, command, log, **options):
        self.log = log
        with open(os.devnull) as nothing, log.open("ab") as output:
            self.popen = popen(command, nothing, output, output, **options)

    @property
    def alive(self):
        return self.popen.poll() is None

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def said(self, text):
        output = self.output
        assert text in output or self.alive, output
        return text in output

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def group_is_gone(self):
        listing = subprocess.check_output(["ps", "-A", "-o", "pgid=,stat="], text=True)
        rows = (line.split() for line in listing.splitlines())
        return not any(int(group) == self.popen.pid and "Z" not in state for group, state in rows)

    def kill(self):
        if not getattr(self, "_killed", False):
            self._killed = True
            self.send(signal.SIGKILL)
        self.popen.wait()

    def stop(self, number=signal.SIGTERM):
        self.popen.send_signal(number)
        return self.popen.wait(60)
