"""One call of a task of the project's, with the request and the hooks that a worker would give it.

Its retries become answers, and are not sent.
"""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from typing import Any, cast

from billiard.einfo import ExceptionInfo
from celery import current_task, states
from celery.exceptions import Retry

from sagas.core.events import EFFECTS, Answer, Outcome, TaskRetry
from sagas.definition.celery_tasks import ExistingTask
from sagas.definition.context import Context
from sagas.definition.durations import LONGEST
from sagas.definition.exceptions import Causes, may_be_a_bug
from sagas.definition.outcomes import Unknown

_RETRY_OPTIONS = {"args", "kwargs", "exc", "throw", "eta", "countdown", "max_retries"}
_current: ContextVar["TaskCall | None"] = ContextVar("sagas_task_call", default=None)


class TaskCall:
    def __init__(self, existing: ExistingTask, context: Context, arguments: dict[str, Any]) -> None:
        self._existing, self._task = existing, existing.task
        self._context, self._arguments = context, arguments
        self._retry: Retry | None = None
        self._cause: BaseException | None = None  # of the retry, or of running out of them
        self._exhausted_by: BaseException | None = None
        self._was_raised = False
        self._changes = ""  # what the retry asks for that a step cannot do
        self.said: object = None
        # On this one task. A retry counts even if its exception never leaves the task.
        vars(self._task).setdefault("retry", partial(_retry, self._task))

    @contextmanager
    def requested(self) -> Iterator[None]:
        """Call this in a copy of the context."""
        attempt, context = current_task.request if current_task else {}, self._context
        headers = dict(attempt.get("headers") or {})
        # Celery keeps a task's id through its retries, so a task may give it to a provider.
        request: dict[str, Any] = {
            "id": context.idempotency_key,
            "root_id": context.run_id,
            "headers": headers,
        }
        request |= {"task": self._existing.name, "args": [], "kwargs": dict(self._arguments)}
        request |= {"retries": attempt.get("retries", 0), "hostname": attempt.get("hostname")}
        request |= {"is_eager": True, "delivery_info": {"is_eager": True}}  # `retry` sends nothing
        self._task.push_request(**headers | request | {"called_directly": False})
        _current.set(self)
        try:
            yield
        finally:
            self._task.pop_request()

    def call(self) -> object:
        """Returns what the task returned or raised, or what stands for its retry."""
        try:
            self._task.before_start(*self._request)
            self.said = self._existing.body(**self._arguments)
        except Exception as error:
            self.said = error
        if self._retry is None:
            return self.said
        if self._changes:
            return Unknown(f"it retried with other {self._changes}, which a step cannot")
        if self.said is not self._retry and (self.said is not None or self._was_raised):
            went_on = Unknown("it went on after self.retry()")
            return self.said if isinstance(self.said, Exception) else went_on
        self._retry.__context__ = self._cause
        is_believed = self._cause is None or self._says_no_effect(self._cause)
        return self._retry if is_believed else self._cause

    def answer_to(self, error: BaseException) -> Answer | None:
        """What it means, if it comes from `self.retry()`. Its causes may yet overrule that."""
        if error is self._retry:
            kind = TaskRetry.AFTER_ERROR if self._cause else TaskRetry.UNFINISHED
            reason, after = type(self._cause or error).__name__, _seconds(cast(Any, error).when)
            return Answer(Outcome.TRY_AGAIN, reason, after=after, task_retry=kind)
        if self.is_exhausted_by(error) and self._cause and self._says_no_effect(self._cause):
            return Answer(Outcome.REJECTED, f"out of retries ({type(self._cause).__name__})")
        return None

    def is_exhausted_by(self, said: object) -> bool:
        return said is not None and said is self._exhausted_by

    def cause_of(self, error: BaseException) -> BaseException:
        return self._cause or error if error is self._retry else error

    def tell_hooks(self, answer: Answer, is_tried_again: bool) -> None:
        """As in Celery, `on_failure` is for the last attempt only."""
        task, said, request = self._task, self.said, self._request
        if answer.outcome in (*EFFECTS, Outcome.AGAIN):
            _notify(task.on_success, said, *request)
            _notify(task.after_return, states.SUCCESS, said, *request, None)
            return
        error = self._cause if self._retry else said
        try:
            raise error if isinstance(error, Exception) else Unknown(answer.reason)
        except Exception as raised:
            error, info = raised, ExceptionInfo()
        if is_tried_again:
            _notify(task.on_retry, error, *request, info)
        else:
            _notify(task.on_failure, error, *request, info)
            _notify(task.after_return, states.FAILURE, error, *request, info)

    def retry(self, call: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
        given = inspect.signature(call).bind(*args, **options)
        cause = given.arguments.get("exc") or sys.exception()
        # An `except Exception` also catches an inner retry, whose cause is then the real one.
        if cause is None or (cause is not self._retry and cause is not self._exhausted_by):
            self._cause = cause
        try:
            self._retry = call(*args, **options)  # with `throw=False`
        except Retry as retry:
            self._retry, self._was_raised = retry, True
            raise
        except Exception as error:
            self._exhausted_by = error
            raise
        finally:
            self._changes = self._changed_by(options) if self._retry else ""
        return self._retry

    @property
    def _request(self) -> tuple[str, list[Any], dict[str, Any]]:
        return self._context.idempotency_key, [], self._arguments

    def _changed_by(self, options: dict[str, Any]) -> str:
        assert self._retry
        again, signature = self._retry.sig, inspect.signature(self._existing.function)
        named = dict(zip(signature.parameters, again.args, strict=False)) | again.kwargs
        changed = ["arguments"] if named != self._arguments else []
        return ", ".join([*changed, *sorted(options.keys() - _RETRY_OPTIONS)])

    def _says_no_effect(self, error: BaseException) -> bool:
        """A task that retries on any error would also repeat itself after a bug."""
        causes, retried = Causes(error, None, False), getattr(self._task, "autoretry_for", ())
        if causes.lost_reply() or causes.is_refusal():
            return True  # the first is then overruled, and keeps its countdown
        if listed := [kind for kind in retried if isinstance(error, kind)]:
            is_narrow = any(kind not in (Exception, BaseException) for kind in listed)
            return is_narrow and (type(error) in listed or not may_be_a_bug(error))
        return not may_be_a_bug(error)


def _retry(task: Any, *args: Any, **options: Any) -> Any:
    call, current = partial(type(task).retry, task), _current.get()
    if current and current._task is task and task.request.id == current._context.idempotency_key:
        return current.retry(call, args, options)
    return call(*args, **options)


def _notify(hook: Callable[..., object], *arguments: object) -> None:
    """As in a worker, a hook's own error does not change how its task has ended."""
    try:
        hook(*arguments)
    except Exception as error:
        logging.getLogger("sagas").error("%s raised %s", hook.__qualname__, type(error).__name__)


def _seconds(when: float | datetime | None) -> float:
    if isinstance(when, datetime):
        when = (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return min(max(float(when or 0), 0), LONGEST)
