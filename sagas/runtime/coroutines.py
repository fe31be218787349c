"""Lets one thread run many `async def` handlers at once.

Each attempt goes through the same blocking code as any other, in a greenlet. Where that code would
wait for the handler, the greenlet steps aside until the handler's task is done.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar, cast

from greenlet import getcurrent, greenlet

from sagas.runtime import loops

T = TypeVar("T")
Wrap = Callable[[Awaitable[Any]], Awaitable[Any]]

GATHER_SECONDS = 0.002  # after one handler has ended, for others to share its commit

_finish: ContextVar[Callable[[Awaitable[Any]], Any] | None] = ContextVar("finish", default=None)


def finish(awaitable: Awaitable[T]) -> T:
    """Runs an `async def` handler to its end."""
    if own := _finish.get():
        return cast(T, own(awaitable))
    return loops.finish(awaitable)


class Coroutines:
    """The attempts of one executor that are waiting for their handlers."""

    def __init__(self, wrap: Wrap) -> None:
        self._wrap = wrap
        self._waiting: dict[asyncio.Task[Any], greenlet] = {}
        self._done: list[asyncio.Task[Any]] = []
        self._timers: list[asyncio.TimerHandle] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def start(self, attempt: Callable[[], object], seconds: float) -> None:
        """Its handler is cancelled after so many seconds."""
        loop = loops.thread_loop()
        deadline = loop.time() + seconds

        async def until_deadline(awaitable: Awaitable[Any]) -> Any:
            _finish.set(None)
            async with asyncio.timeout_at(deadline):
                return await loops.contained(awaitable)

        def step_aside(awaitable: Awaitable[Any]) -> Any:
            task = loop.create_task(until_deadline(self._wrap(awaitable)))
            task.add_done_callback(self._note_done)
            self._waiting[task] = getcurrent()
            cast(greenlet, getcurrent().parent).switch()
            return task.result()

        own, context = greenlet(attempt), copy_context()
        context.run(_finish.set, step_aside)
        own.gr_context = context
        own.switch()

    def wait(self, seconds: float) -> None:
        """Runs the handlers until some have ended, or for so long."""
        loop = loops.thread_loop()
        self._timers = [loop.call_later(seconds, loop.stop)]
        try:
            loop.run_forever()
        finally:
            for timer in self._timers:
                timer.cancel()
        done, self._done = self._done, []
        for task in done:
            self._waiting.pop(task).switch()

    def cancel(self) -> None:
        for task in self._waiting:
            task.cancel()
        while self._waiting:
            self.wait(1)

    def _note_done(self, task: asyncio.Task[Any]) -> None:
        self._done.append(task)
        if len(self._done) == len(self._waiting):
            task.get_loop().stop()
        elif len(self._done) == 1:
            self._timers.append(task.get_loop().call_later(GATHER_SECONDS, task.get_loop().stop))
