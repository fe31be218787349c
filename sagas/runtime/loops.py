"""Runs `async def` handlers. Each thread keeps one loop, so clients can keep their connections.

The loop stands still between handlers. Whatever one of them left on it would go on inside another
run's attempt, so it is ended first.
"""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar, cast
from weakref import WeakSet

from sagas.definition.outcomes import Interrupted
from sagas.runtime.logs import logger

T = TypeVar("T")

CLEANUP_SECONDS = 1  # for a cancelled task, before it is cancelled again
MAX_CANCELS = 5
# These keep tasks and timers of their own that serve a connection or a pool.
CLIENTS = {
    *("aio_pika", "aiohttp", "aiokafka", "aiomqtt", "aiomysql", "aiormq", "aiosmtplib", "asyncpg"),
    *("asyncssh", "grpc", "nats", "playwright", "psycopg_pool", "pymongo", "redis", "websockets"),
}

_local = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_local).clear())


class HandlerLoop(asyncio.SelectorEventLoop):
    """Knows which tasks, timers and threads are the running handler's."""

    def __init__(self) -> None:
        super().__init__()
        self._background: WeakSet[asyncio.Task[Any]] = WeakSet()
        self._timers: WeakSet[asyncio.TimerHandle] = WeakSet()
        self._jobs: set[Future[Any]] = set()
        self._threads: Executor = ThreadPoolExecutor(thread_name_prefix="asyncio")

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task, context = super().create_task(coro, **options), options.get("context")
        detached = context is not None and not context  # given an empty `Context()`
        by_client = _package(_caller("create_task", "ensure_future", "_ensure_future")) in CLIENTS
        if detached or self._in_background() or (by_client and _is_a_clients_own(coro)):
            self._background.add(task)
        return task

    def call_at(self, *args: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        timer, caller = super().call_at(*args, **options), _package(_caller("call_later"))
        if caller != "asyncio" and caller not in CLIENTS and not self._in_background():
            self._timers.add(timer)
        return timer

    def set_default_executor(self, executor: Executor) -> None:
        self._threads = executor

    def run_in_executor(  # type: ignore[override]
        self, executor: Executor | None, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        job = (executor or self._threads).submit(func, *args)
        if not self._in_background():
            self._jobs.add(job)
            job.add_done_callback(self._jobs.discard)
        return asyncio.wrap_future(job, loop=self)

    def end_leftovers(self) -> bool:
        """Returns whether any was still at work."""
        at_work = bool(self._jobs) or any(not task.cancelling() for task in self._tasks())
        cancels = 0
        while True:
            while self._timers:
                self._timers.pop().cancel()
            # A thread cannot be cancelled, so the attempt lasts until it has returned.
            running = [job for job in list(self._jobs) if not job.cancel() and not job.done()]
            tasks = self._tasks()
            if not (tasks or running):
                return at_work
            for task in tasks:
                if cancels >= MAX_CANCELS and not running:
                    with suppress(Exception):
                        cast(Any, task.get_coro()).close()
                task.cancel()
            waits = [*tasks, *(asyncio.wrap_future(job, loop=self) for job in running)]
            for each in waits:  # or asyncio would log its error, which may quote a payload
                each.add_done_callback(lambda done: done.cancelled() or done.exception())
            self.run_until_complete(asyncio.wait(waits, timeout=CLEANUP_SECONDS))
            cancels += 1

    def _tasks(self) -> list[asyncio.Task[Any]]:
        return [task for task in asyncio.all_tasks(self) if task not in self._background]

    def _in_background(self) -> bool:
        return asyncio.current_task(self) in self._background


def finish(awaitable: Awaitable[T]) -> T:
    # Put back only once it is clean: a time limit may also strike while it is being cleaned.
    loop: HandlerLoop = vars(_local).pop("loop", None) or HandlerLoop()
    try:
        said = loop.run_until_complete(awaitable)
    except BaseException as error:
        if _cleaned_up(loop) and isinstance(error, Exception):
            raise Interrupted(error) from None
        raise
    if _cleaned_up(loop):
        logger.warning("cancelled the tasks that an async handler had left running")
        raise Interrupted(said)
    return said


def _cleaned_up(loop: HandlerLoop) -> bool:
    at_work = loop.end_leftovers()
    _local.loop = loop
    return at_work


def _is_a_clients_own(coro: object) -> bool:
    return _package(getattr(coro, "cr_frame", None)) in CLIENTS


def _caller(*through: str) -> FrameType | None:
    """The frame that called a method of the loop, directly or through these functions."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name in through:
        frame = frame.f_back
    return frame


def _package(frame: FrameType | None) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""
