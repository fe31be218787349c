"""Makes the check of `uncommitted` under an app context that was pushed and is never popped.

Tasks and requests then share that context and its session, and no teardown comes.
"""

import atexit
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import flask.globals
from celery import Task, signals
from flask import request, request_started, request_tearing_down

from sagas.contrib.flask import uncommitted
from sagas.core.errors import SagaError
from sagas.runtime.celery import internals

_CHECKED = "sagas.checked"


def watch() -> None:
    signals.worker_init.connect(_watch_tasks)
    request_started.connect(_begin_request)
    request_tearing_down.connect(_end_request)
    atexit.unregister(_end_process)
    atexit.register(_end_process)


def _watch_tasks(sender: Any, **_: Any) -> None:
    """Wraps what the worker calls, as no signal of Celery's can fail a task."""
    for task in sender.app.tasks.values():
        internals.wrap_body(task, partial(_checked, task))


def _checked(task: Task, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(*arguments: Any, **options: Any) -> Any:
        if task.request.called_directly or task.request.is_eager:  # its caller may yet commit
            return function(*arguments, **options)
        try:
            result = function(*arguments, **options)
            uncommitted.check()
            return result
        finally:
            uncommitted.roll_back()

    return checked


def _begin_request(_: object, **__: Any) -> None:
    # Starts from before the request are its caller's to commit, as in a test.
    if _borrows_app_context() and not uncommitted.exist():
        request.environ[_CHECKED] = True


def _borrows_app_context() -> bool:
    """Only this private record tells. A Flask without it gives each request its own context."""
    current = getattr(flask.globals, "_cv_request", None)
    return current is not None and current.get()._cv_tokens[0][1] is None


def _end_request(_: object, exc: BaseException | None = None, **__: Any) -> None:
    if request.environ.pop(_CHECKED, False):
        try:
            if exc is None:
                uncommitted.check()
        finally:
            uncommitted.roll_back()


def _end_process() -> None:
    if hasattr(sys, "last_value"):  # it is ending with a traceback already
        return
    try:
        uncommitted.check()
    except SagaError as error:
        with suppress(Exception):
            print(f"SagaError: {error}", file=sys.stderr, flush=True)
            logging.shutdown()
            sys.stdout.flush()
        os._exit(1)  # an exit function has no other way to set the status
