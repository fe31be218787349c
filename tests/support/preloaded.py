"""The process that `forkserver` forks. It takes requests on stdin, until that is closed."""

import atexit
import gc
import json
import os
import runpy
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from importlib import import_module, invalidate_caches
from select import select
from types import ModuleType

# None of these reads its settings, or the environment, as it is imported.
MODULES = """
    celery.app.amqp celery.app.control celery.app.events celery.app.log celery.apps.beat
    celery.apps.worker celery.bin.celery celery.concurrency.prefork celery.concurrency.thread
    celery.events.state celery.fixups.django celery.loaders.app celery.worker.autoscale
    celery.worker.components celery.worker.consumer celery.worker.strategy
    kombu.transport.pyamqp kombu.transport.redis psycopg sqlalchemy.dialects.postgresql
    sqlalchemy.dialects.sqlite sagas.console.cli
    alembic.command alembic.config sqlalchemy.orm flask flask_sqlalchemy
    django.contrib.admin django.core.management django.db.migrations.executor django.test
    pytest
"""


def serve():
    """Returns only in a fork, with the request that it is for."""
    requests, clients = socket.socket(fileno=os.dup(0)), {}
    exits, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if exits in select([exits, requests], [], [])[0]:
            exits.recv(1024)
            report_exits(clients)
            continue
        if not (descriptors := socket.recv_fds(requests, 1, 4)[1]):
            os._exit(0)
        client, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
        if not (pid := os.fork()):
            break
        clients[pid] = client
        for each in streams:
            os.close(each)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for each in (requests, exits, alarm, *clients.values()):
        each.close()
    for number, each in enumerate(streams):
        os.dup2(each, number)
        os.close(each)
    os.setsid()
    with client, client.makefile("rb") as lines:
        client.sendall(b"%d\n" % os.getpid())  # only now can its group be signalled
        return json.loads(lines.readline())


def report_exits(clients):
    while clients and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        with suppress(OSError), clients.pop(ended[0]) as client:
            client.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))


def run(arguments, cwd, env):
    """As `python` would with these arguments."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    if env.get("PYTHONPATH"):
        sys.path[1:1] = map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep))
    invalidate_caches()
    match arguments:
        case ["-m", module, *rest]:
            sys.path[0], sys.argv[1:] = cwd, rest
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.path[0], sys.argv[:] = "", ["-c", *rest]
            main = sys.modules["__main__"] = ModuleType("__main__")
            exec(code, vars(main))
        case [script, *_]:
            sys.path[0], sys.argv[:] = os.path.dirname(os.path.abspath(script)), arguments
            runpy.run_path(script, run_name="__main__")


def main():
    code = None

    @atexit.register  # first, so that it runs last
    def skip_freeing_the_modules():
        if isinstance(code, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)

    gc.disable()
    for name in MODULES.split():
        import_module(name)
    sys.modules["sagas"].__doc__ += " PYTEST_DONT_REWRITE"  # or pytest warns that it is too late
    gc.freeze()  # or each fork's first collection would copy all of this memory
    gc.set_threshold(20_000)
    gc.enable()
    try:
        run(**serve())
    except SystemExit as error:
        code = error.code or 0
        raise
    code = 0


if __name__ == "__main__":
    main()
