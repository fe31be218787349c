"""Runs `async def` handlers. Each thread keeps one loop, so clients can keep their connections.

Each handler has a scope, which owns the tasks, timers and threads that it starts. They would
otherwise go on after its report, so they end with it. Other handlers on the loop are not touched.
"""

import asyncio
import os
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from types import FrameType
from typing import Any, TypeVar, cast
from weakref import WeakSet

from sagas.definition.cancelling import is_idle, is_users
from sagas.definition.exceptions import is_aiohttps_resend
from sagas.definition.frames import callers, package_of
from sagas.definition.outcomes import Interrupted
from sagas.runtime.logs import log_error, logger

__all__ = ["Scope", "finish", "thread_loop"]

T = TypeVar("T")

CLEANUP_SECONDS = 1  # for a cancelled task, before it is cancelled again
MAX_CANCELS = 5
# These keep tasks and timers of their own that serve a connection or a pool.
CLIENTS = {
    *("aio_pika", "aiohttp", "aiokafka", "aiomqtt", "aiomysql", "aiormq", "aiosmtplib", "asyncpg"),
    *("asyncssh", "grpc", "nats", "playwright", "psycopg_pool", "pymongo", "redis", "websockets"),
}
# These poll with timeouts, and raise an error of their own for one that loses a reply.
_TIMING_THEMSELVES = {*CLIENTS, "httpcore", "psycopg"}
_PLUMBING = ("asyncio", "anyio", "async_timeout", "contextlib")

_LEFT_RUNNING = "while other tasks of the handler were running"
_CANCELLED = "after the handler had cancelled work that was under way"
_RESENT = "after aiohttp had sent a request twice"

_scope: ContextVar["Scope | None"] = ContextVar("sagas_scope", default=None)
_in_clients_timer = ContextVar("sagas_in_clients_timer", default=False)
_local = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_local).clear())


def thread_loop() -> asyncio.AbstractEventLoop:
    loop: _Loop | None = getattr(_local, "loop", None)
    if loop is None or loop.is_closed() or (loop.unclean and not loop.is_running()):
        loop = _local.loop = _Loop()
    return loop


def finish(awaitable: Awaitable[T]) -> T:
    """`Scope.run` on this thread's loop, for blocking code."""
    loop, scope = cast(_Loop, thread_loop()), Scope()
    if loop.is_running():
        raise RuntimeError("an async handler cannot be run from inside another")
    loop.unclean = True  # a time limit may also strike while it is being cleaned
    task: asyncio.Task[T] = loop.create_task(scope.run(awaitable))
    try:
        return loop.run_until_complete(task)
    finally:
        if not (task.done() and scope.ended):
            task.cancel()
        # One turn, or a stop that was queued for an interrupted run would cut the next one short.
        loop.stop()
        loop.run_forever()
        if not (task.done() and scope.ended):
            loop.run_until_complete(asyncio.wait([task], timeout=CLEANUP_SECONDS * MAX_CANCELS))
            loop.run_until_complete(scope.end())
        _retrieve(task)
        loop.unclean = False


class Scope:
    """What one handler has started and not yet finished."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self.timers: WeakSet[asyncio.TimerHandle] | None = None  # most handlers set none
        self.jobs: set[Future[Any]] = set()
        self.doubt = ""  # why its word that nothing happened cannot be taken
        self.ended = False

    async def run(self, awaitable: Awaitable[T]) -> T:
        """Awaits a handler, and ends what it leaves, also when this is cancelled."""
        handler = self.begin(asyncio.get_running_loop(), awaitable)
        try:
            await asyncio.wait([handler])
        finally:
            await self.end()
        return self.result(handler)

    def begin(self, loop: asyncio.AbstractEventLoop, awaitable: Awaitable[T]) -> asyncio.Task[T]:
        handler = _with(_scope, self).run(loop.create_task, self._handle(awaitable))
        self.tasks.add(handler)  # on any loop
        handler.add_done_callback(_retrieve)
        return handler

    def result(self, handler: asyncio.Task[T]) -> T:
        """Raises `Interrupted`, with what it said, if some of its work has no known outcome."""
        if not self.doubt:
            return handler.result()
        try:
            said: object = handler.result()
        except Exception as error:
            raise Interrupted(error, self.doubt) from None
        if self.doubt == _LEFT_RUNNING:
            logger.warning("cancelled the tasks that an async handler had left running")
        raise Interrupted(said, self.doubt)

    async def _handle(self, awaitable: Awaitable[T]) -> T:
        handler = asyncio.current_task()
        try:
            return await awaitable
        finally:  # at once, since a leftover may finish within the next turns of the loop
            self._stop_timers_and_note_leftovers(handler)

    def adopt(self, task: asyncio.Task[Any], begun_by_user: bool) -> None:
        def watched_cancel(msg: object = None) -> bool:
            if not (task.done() or _is_clients_timeout(sys._getframe(1))):
                if not is_idle(task, begun_by_user, self.tasks):
                    self.note(_CANCELLED)
            return type(task).cancel(task, msg)

        def release(_: object) -> None:
            self.tasks.discard(task)
            del task.cancel

        self.tasks.add(task)
        cast(Any, task).cancel = watched_cancel  # not a subclass, so that any task factory works
        task.add_done_callback(release)

    def note(self, doubt: str) -> None:
        self.doubt = self.doubt or doubt

    def end_if_empty(self) -> bool:
        self._stop_timers_and_note_leftovers()
        self.ended = not (self.jobs or self.tasks)
        return self.ended

    async def end(self) -> None:
        """Returns once nothing is left, and only then gives way to being cancelled."""
        cancels, cancelled = 0, None
        while True:
            self._stop_timers_and_note_leftovers()
            # A thread cannot be cancelled, so the attempt lasts until it has returned.
            running = [job for job in list(self.jobs) if not job.cancel() and not job.done()]
            tasks = [task for task in self.tasks if not task.done()]
            if not (tasks or running):
                break
            for task in tasks:
                if cancels >= MAX_CANCELS and not running:
                    with suppress(Exception):
                        cast(Any, task.get_coro()).close()
                        self.tasks.discard(task)
                task.cancel()
            waits = [*tasks, *map(asyncio.wrap_future, running)]
            for each in waits:
                each.add_done_callback(_retrieve)
            try:
                await asyncio.wait(waits, timeout=CLEANUP_SECONDS)
            except asyncio.CancelledError as error:
                cancelled = error
            cancels += 1
        self.ended = True
        if cancelled:
            raise cancelled

    def _stop_timers_and_note_leftovers(self, handler: object = None) -> None:
        while self.timers:
            self.timers.pop().cancel()
        if any(not job.done() for job in list(self.jobs)) or any(
            not (task is handler or task.done() or task.cancelling()) for task in self.tasks
        ):
            self.note(_LEFT_RUNNING)


class _Loop(asyncio.SelectorEventLoop):
    """Gives each task, timer and thread to the scope in which it is started."""

    def __init__(self) -> None:
        super().__init__()
        self.unclean = False
        self._threads: Executor = ThreadPoolExecutor(thread_name_prefix="asyncio")

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        context, creator = options.get("context"), _initiator(sys._getframe(1))
        detached = context is not None and not context  # given an empty `Context()`
        clients_own = {package_of(creator), package_of(getattr(coro, "cr_frame", None))} <= CLIENTS
        scope = None if detached or clients_own else _current_scope()
        if (_scope.get() if context is None else context.get(_scope)) is not scope:
            options["context"] = _with(_scope, scope, context)
        task = super().create_task(coro, **options)
        if scope:
            scope.adopt(task, is_users(creator))
        return task

    def call_soon(self, callback: Any, *args: Any, **options: Any) -> asyncio.Handle:  # type: ignore[override]
        # The first step of an `asyncio.Task(...)`, which does not come through `create_task`.
        if type(callback).__name__ == "TaskStepMethWrapper" and is_users(sys._getframe(1)):
            if options.get("context") and (scope := _current_scope()):
                scope.adopt(callback.__self__, begun_by_user=True)
        return super().call_soon(callback, *args, **options)

    def call_at(self, *args: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        if not (scope := _current_scope()):
            return super().call_at(*args, **options)
        frame = sys._getframe(1)
        caller = package_of(frame.f_back if frame.f_code.co_name == "call_later" else frame)
        if package_of(_initiator(frame)) in _TIMING_THEMSELVES:
            options["context"] = _with(_in_clients_timer, True, options.get("context"))
        timer = super().call_at(*args, **options)
        if caller != "asyncio" and caller not in CLIENTS:
            scope.timers = scope.timers or WeakSet()
            scope.timers.add(timer)
        return timer

    def create_future(self) -> asyncio.Future[Any]:
        """Two things leave no trace but that they wait on a new future."""
        if scope := _current_scope():
            frame = sys._getframe(1)
            if package_of(frame) == "aiohttp" and any(map(is_aiohttps_resend, callers(frame))):
                scope.note(_RESENT)
            # Python 3.11's `wait_for` gives up on a plain future without cancelling any task.
            if frame.f_code.co_name == "_cancel_and_wait" and not _is_clients_timeout(frame):
                if frame.f_locals.get("fut") not in scope.tasks:
                    scope.note(_CANCELLED)
        return super().create_future()

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        """Asyncio's own would quote the error and the arguments, which may hold a payload."""
        error = context.get("exception")
        if isinstance(error, BaseException):
            log_error("a task or callback of an async handler raised", error)
        else:
            logger.warning("asyncio: %s", context.get("message", "").partition("\n")[0])

    def set_default_executor(self, executor: Executor) -> None:
        self._threads = executor

    def run_in_executor(  # type: ignore[override]
        self, executor: Executor | None, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        job = (executor or self._threads).submit(func, *args)
        # A lookup that outlasts a connect timeout sends nothing.
        if (scope := _current_scope()) and func is not socket.getaddrinfo:
            scope.jobs.add(job)
            job.add_done_callback(scope.jobs.discard)
        return asyncio.wrap_future(job, loop=self)


def _current_scope() -> Scope | None:
    """The callbacks of a kept connection still carry the scope of the handler that opened it."""
    scope = _scope.get()
    return None if scope is None or scope.ended else scope


def _with(variable: ContextVar[T], value: T, context: Context | None = None) -> Context:
    context = copy_context() if context is None else context.copy()
    context.run(variable.set, value)
    return context


def _initiator(frame: FrameType) -> FrameType | None:
    return next((each for each in callers(frame) if package_of(each) not in _PLUMBING), None)


def _is_clients_timeout(frame: FrameType) -> bool:
    return _in_clients_timer.get() or package_of(_initiator(frame)) in _TIMING_THEMSELVES


def _retrieve(future: asyncio.Future[Any]) -> None:
    """Or asyncio would log its error, which may quote a payload."""
    if future.done() and not future.cancelled():
        future.exception()
