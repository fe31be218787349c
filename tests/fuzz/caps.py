"""Runs a test in a child process, with a cap on its memory and on the CPU time of each example."""

import faulthandler
import multiprocessing
import re
import resource
import signal
import sys
import traceback
from functools import wraps
from math import ceil
from pathlib import Path
from time import process_time

import pytest

MEMORY = 256 * 2**20  # beyond what the child inherits
CPU_SECONDS = 5


class _OutOfTime(BaseException):
    """Not an Exception, which the product might take for a handler's."""


def in_a_child(test, memory=MEMORY):
    if sys.platform != "linux":
        pytest.skip("the cap on memory needs Linux")
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_run, args=(test, memory, writer))
    child.start()
    writer.close()
    try:
        failure = reader.recv()
    except EOFError:
        child.join()
        failure = f"the child ended with {child.exitcode}: {signal.strsignal(abs(child.exitcode))}"
    finally:
        child.kill()
        child.join()
        reader.close()
    if failure:
        pytest.fail(failure, pytrace=False)


def with_a_cpu_cap(example, seconds=CPU_SECONDS):
    @wraps(example)
    def capped(*args, **kwargs):
        signal.signal(signal.SIGPROF, _interrupt)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        # Native code runs no Python signal handler, so the kernel ends the process soon after.
        _limit(resource.RLIMIT_CPU, ceil(process_time() + 1.5 * seconds))
        try:
            return example(*args, **kwargs)
        except _OutOfTime as error:
            raise AssertionError(f"it took more than {seconds} s of CPU time") from error
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            _limit(resource.RLIMIT_CPU, resource.getrlimit(resource.RLIMIT_CPU)[1])

    return capped


def _run(test, memory, writer):
    # Not the address space, of which each thread reserves much and uses little.
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    _limit(resource.RLIMIT_DATA, used + memory)
    _limit(resource.RLIMIT_CORE, 0)
    faulthandler.register(signal.SIGXCPU, file=2, chain=True)
    try:
        test()
    except BaseException:
        writer.send(traceback.format_exc())
    else:
        writer.send(None)


def _limit(kind, soft):
    resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))


def _interrupt(*_):
    raise _OutOfTime
