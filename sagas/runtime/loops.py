"""Runs `async def` handlers. Each thread keeps one loop, so clients can keep their connections."""

import asyncio
import os
import threading
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")

_local = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_local).clear())


def finish(awaitable: Awaitable[T]) -> T:
    if not hasattr(_local, "loop"):
        _local.loop = asyncio.new_event_loop()
    loop: asyncio.AbstractEventLoop = _local.loop
    task = asyncio.ensure_future(awaitable, loop=loop)
    try:
        return loop.run_until_complete(task)
    finally:
        # A time limit interrupts the loop, not the handler, which would resume under the next one.
        if task.cancel():
            loop.run_until_complete(asyncio.wait([task]))
