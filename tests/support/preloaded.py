"""The process that `forkserver` forks. It takes requests on stdin, until that is closed."""

import gc
import json
import os
import runpy
import socket
import sys
import tempfile
from contextlib import suppress
from importlib import import_module, invalidate_caches
from types import ModuleType

# No more than a worker or a command imports anyway, apart from the app.
MODULES = """
    celery.app.amqp celery.app.control celery.app.events celery.app.log celery.apps.beat
    celery.apps.worker celery.bin.celery celery.concurrency.prefork celery.concurrency.thread
    celery.events.state celery.fixups.django celery.loaders.app celery.worker.autoscale
    celery.worker.components celery.worker.consumer celery.worker.strategy
    kombu.transport.pyamqp kombu.transport.redis psycopg sqlalchemy.dialects.postgresql
    sqlalchemy.dialects.sqlite sagas.console.cli
"""


def serve():
    """Returns only in a fork, with the request that it is for."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            if not os.fork():
                break
            for each in descriptors:
                os.close(each)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        else:
            os._exit(0)
    with socket.socket(fileno=descriptors[0]) as client, client.makefile("rb") as lines:
        request = json.loads(lines.readline())
        if pid := os.fork():
            report_exit(pid, client)
        os.setsid()
        client.sendall(b"%d\n" % os.getpid())  # only now can its group be signalled
    for number, each in enumerate(descriptors[1:]):
        os.dup2(each, number)
        os.close(each)
    return request


def report_exit(pid, client):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        client.sendall(b"%d\n" % code)
    os._exit(0)


def run(arguments, cwd, env):
    """As `python` would with these arguments."""
    os.chdir(cwd)
    inherited = python_path()
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.path[1:] = python_path() + sys.path[1 + len(inherited) :]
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


def python_path():
    listed = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return list(dict.fromkeys(os.path.abspath(each) for each in listed if each))


if __name__ == "__main__":
    gc.disable()
    for name in MODULES.split():
        import_module(name)
    gc.freeze()  # or each fork's first collection would copy all of this memory
    gc.enable()
    run(**serve())
