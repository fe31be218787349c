"""Acts when something has taken too long. Setting and clearing a timer costs no system call."""

import os
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from threading import Lock, Thread
from time import monotonic

RESOLUTION = 0.05

_timers: dict[Hashable, tuple[float, Callable[[], object]]] = {}
_started = Lock()  # held once this process has the thread


def set_timer(key: Hashable, seconds: float, action: Callable[[], object]) -> None:
    """Replaces the timer of that key. The action must not block."""
    _timers[key] = monotonic() + seconds, action
    if _started.acquire(blocking=False):
        with suppress(RuntimeError):  # no thread can be started while the interpreter exits
            Thread(target=_watch, name="sagas-watchdog", daemon=True).start()


def clear_timer(key: Hashable) -> None:
    _timers.pop(key, None)


def _watch() -> None:
    while True:
        time.sleep(RESOLUTION)
        now = monotonic()
        for key, timer in _timers.copy().items():
            if timer[0] <= now and _timers.get(key) is timer:
                clear_timer(key)
                with suppress(Exception):
                    timer[1]()


def _forget() -> None:
    global _started
    _timers.clear()
    _started = Lock()


os.register_at_fork(after_in_child=_forget)
