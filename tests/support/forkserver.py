"""Starts Python programs as forks of one process that has already imported Celery and `sagas`.

Those imports take most of a second, and the tests start hundreds of processes. A fork has its own
session, environment, folder and streams, and imports its app for itself. A test that is marked
`cold` gets ordinary processes, and so does all code outside pytest.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_server = None


class ForkServer:
    def __init__(self):
        self._socket = self._process = None

    @contextmanager
    def in_use(self):
        global _server
        _server = self
        try:
            yield
        finally:
            _server = None

    def fork(self, streams):
        """Returns a socket that takes the request, and gives the pid and then the exit code."""
        if not self._process:
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", "tests.support.preloaded"],
                    cwd=_ROOT,
                    stdin=theirs,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [b"."], [each.fileno() for each in (theirs, *streams)])
        return ours

    def close(self):
        if self._process:
            self._socket.close()
            self._process.wait()


class Fork:
    """The part of `subprocess.Popen` that the tests use."""

    returncode = None

    def __init__(self, command, streams, cwd, env):
        self.args = command
        with closing(_server.fork(streams)) as channel:
            request = {"arguments": command[1:], "cwd": str(cwd), "env": env}
            channel.sendall(json.dumps(request).encode() + b"\n")
            self._replies = channel.makefile("rb", buffering=0)
        self.pid = int(self._replies.readline())

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._replies, select.POLLIN)
            if not poller.poll(timeout and timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._replies:
                self.returncode = int(self._replies.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def popen(command, stdin, stdout, stderr, cwd=None, env=None, **options):
    """Starts any program in a session of its own. The three streams are open files."""
    command, env = [str(part) for part in command], dict(os.environ if env is None else env)
    if _server and not options and _can_fork(command, env):
        env = {name: os.fspath(value) for name, value in env.items()}
        return Fork(command, (stdin, stdout, stderr), cwd or Path.cwd(), env)
    streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
    return subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **streams, **options)


def _can_fork(command, env):
    if command[0] != sys.executable:
        return False
    # The interpreter reads these as it starts, and another path may hold another release.
    settings = {name for name in env if name.startswith("PYTHON")}
    if env.get("PYTHONPATH") == str(_ROOT):
        settings.remove("PYTHONPATH")
    return (
        (command[1] in ("-m", "-c") or not command[1].startswith("-"))
        and all(env[name] == os.environ.get(name) for name in settings)
        and not any("gevent" in part for part in command)  # it must patch before the imports
    )
