"""Lets one thread run many `async def` handlers at once.

Each attempt goes through the same blocking code as any other, in a greenlet. Where that code would
wait for the handler, the greenlet steps aside until the handler's task is done.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from functools import partial
from math import inf
from typing import Any, TypeVar, cast

from greenlet import getcurrent, greenlet

from sagas.runtime import loops

T = TypeVar("T")
Wrap = Callable[[Awaitable[Any]], Awaitable[Any]]

GATHER_SECONDS = 0.002  # after one handler has ended, for others to share its commit
_EXITS = (SystemExit, KeyboardInterrupt)

_finish: ContextVar[Callable[[Awaitable[Any]], Any] | None] = ContextVar("finish", default=None)


class HandlerExited(Exception):
    """Stands for the likes of `SystemExit`, from a handler that shares its thread."""


def finish(awaitable: Awaitable[T]) -> T:
    """Runs an `async def` handler to its end."""
    if own := _finish.get():
        return cast(T, own(awaitable))
    return loops.finish(awaitable)


class Coroutines:
    """The attempts of one executor that are waiting for their handlers."""

    def __init__(self, wrap: Wrap) -> None:
        self._wrap = wrap
        self._waiting: dict[asyncio.Task[Any], tuple[greenlet, float]] = {}  # with its deadline
        self._first_deadline = inf  # or earlier; a timer for each would cost more than its task
        self._done: list[asyncio.Task[Any]] = []
        self._timers: list[asyncio.TimerHandle] = []
        self._idle: list[greenlet] = []  # a new one has to map memory for its stack
        self._is_cancelled = False

    def __len__(self) -> int:
        return len(self._waiting)

    def start(self, attempt: Callable[[], object], seconds: float) -> None:
        """Its handler is cancelled after so many seconds."""
        own, context = self._idle.pop() if self._idle else greenlet(self._serve), copy_context()
        context.run(_finish.set, partial(self._finish, loops.thread_loop().time() + seconds))
        own.gr_context = context
        own.switch([attempt])

    def wait(self, seconds: float) -> None:
        """Runs the handlers until some have ended, or for so long."""
        loop = loops.thread_loop()
        self._timers = [loop.call_at(min(loop.time() + seconds, self._first_deadline), loop.stop)]
        try:
            loop.run_forever()
        except _EXITS:
            pass  # asyncio lets these out of a task, which also keeps them for its own attempt
        finally:
            for timer in self._timers:
                timer.cancel()
        done, self._done = self._done, []
        self._resume(done)
        if (now := loop.time()) >= self._first_deadline:
            self._resume([task for task, (_, at) in self._waiting.items() if at <= now])
            self._first_deadline = min((at for _, at in self._waiting.values()), default=inf)

    def close(self) -> None:
        """Cancels the handlers that are left."""
        self._is_cancelled = True
        self._resume([task for task, (_, at) in self._waiting.items() if at < inf])
        while self._waiting:
            self.wait(1)
        while self._idle:
            self._idle.pop().throw()

    def _serve(self, given: list[Callable[[], object]]) -> None:
        while True:
            given.pop()()  # so that an idle greenlet keeps no attempt's values
            self._idle.append(own := getcurrent())
            own.gr_context = None
            given = cast(greenlet, own.parent).switch()

    def _finish(self, deadline: float, awaitable: Awaitable[T]) -> T:
        loop, scope, context = loops.thread_loop(), loops.Scope(), copy_context()
        context.run(_finish.set, None)
        handler: asyncio.Task[T] = context.run(scope.begin, loop, self._wrap(awaitable))
        self._step_aside(handler, deadline)
        is_in_time = handler.done()
        if not scope.end_if_empty():
            self._step_aside(loop.create_task(scope.end(), context=context), inf)
        if not is_in_time:
            raise asyncio.CancelledError if self._is_cancelled else TimeoutError
        try:
            return scope.result(handler)
        except (Exception, asyncio.CancelledError):
            raise
        except BaseException as error:  # which would end every attempt on this thread
            raise HandlerExited(type(error).__name__) from error

    def _step_aside(self, task: asyncio.Task[Any], until: float) -> None:
        task.add_done_callback(self._note_done)
        self._waiting[task] = getcurrent(), until
        self._first_deadline = min(self._first_deadline, until)
        cast(greenlet, getcurrent().parent).switch()

    def _resume(self, tasks: list[asyncio.Task[Any]]) -> None:
        for task in tasks:
            if waiter := self._waiting.pop(task, None):
                waiter[0].switch()

    def _note_done(self, task: asyncio.Task[Any]) -> None:
        self._done.append(task)
        if len(self._done) >= len(self._waiting):
            task.get_loop().stop()
        elif len(self._done) == 1:
            self._timers.append(task.get_loop().call_later(GATHER_SECONDS, task.get_loop().stop))
