"""Gives the runtime's modules the kernel's threads, clock and randomness, by whatever name."""

import concurrent.futures
import os
import secrets
import sys
import threading
import time
import uuid
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from greenlet import getcurrent

from sagas.runtime import journal, threads
from sagas.runtime.celery import host
from sagas.store import failures, watchdog
from tests.simulation.runtime.kernel import Condition, Event, Lock


def monotonic():
    process = getcurrent().process
    return process.kernel.now - process.booted_at


def future(kernel):
    made = concurrent.futures.Future()
    made._condition = Condition(kernel)
    return made


class Thread:
    def __init__(self, target, args=(), **_):
        self._call = partial(target, *args)

    def start(self):
        self._thread = getcurrent().process.spawn(self._call)

    def join(self, timeout=None):
        self._thread.ended.wait(timeout)


class SortedFolder(type(Path())):
    def glob(self, pattern):
        return sorted(super().glob(pattern))


def install(kernel, patch):
    bits, timers = kernel.random.getrandbits, {}

    def set_timer(key, seconds, action):
        timers[key], process = (own := object()), getcurrent().process

        def fire():
            if timers.get(key) is own:
                action()

        kernel.after(seconds, lambda: timers.get(key) is own and process.spawn(fire))

    stand_ins = [
        (time.sleep, kernel.sleep),
        (time.monotonic, monotonic),
        (time.time, lambda: kernel.now),
        (time.time_ns, lambda: int(kernel.now * 1e9)),
        (threading.Thread, Thread),
        (threading.Lock, partial(Lock, kernel)),
        (threading.RLock, partial(Lock, kernel)),
        (threading.Event, partial(Event, kernel)),
        (threading.Condition, partial(Condition, kernel)),
        (concurrent.futures.Future, partial(future, kernel)),
        (secrets.randbits, bits),
        (secrets.token_hex, lambda size: kernel.random.randbytes(size).hex()),
        (uuid.uuid4, lambda: uuid.UUID(int=bits(128), version=4)),
        (watchdog.set_timer, set_timer),
        (watchdog.clear_timer, lambda key: timers.pop(key, None)),
    ]
    by_identity = {id(real): _on_this_thread(own, real) for real, own in stand_ins}
    clock = {name: by_identity[id(getattr(time, name))] for name in ("sleep", "monotonic")}
    by_identity[id(time)] = SimpleNamespace(**clock)
    for module in [each for name, each in sys.modules.items() if name.startswith("sagas.runtime.")]:
        for name, value in list(vars(module).items()):
            if id(value) in by_identity:
                patch.setattr(module, name, by_identity[id(value)])
    patch.setattr(failures, "set_timer", lambda *_: None)  # `network.py` has these deadlines
    patch.setattr(threads, "_backgrounds", [])
    patch.setattr(host, "_stopping", set())
    patch.setattr(journal.Journal, "close", _unless_killed(journal.Journal.close))


def _on_this_thread(own, real):
    """The threads that earlier tests have left behind are no part of the simulation."""
    ours = threading.get_ident()
    return lambda *given, **named: (own if threading.get_ident() == ours else real)(*given, **named)


def _unless_killed(close):
    def close_or_abandon(self, unstored):
        if not getcurrent().process.is_dead:
            close(self, unstored)
        elif self._file is not None:
            os.close(self._file)

    return close_or_abandon
