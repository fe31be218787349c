"""Each attempt is a Celery task, called in place with its own id, signals and run's headers.

The message under which it was claimed is no task in that sense, so one run's context is never
around another's attempt.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from logging import LogRecord
from typing import Any, NamedTuple

from celery import Task, signals
from celery.exceptions import Ignore, Retry

from sagas.core.events import EFFECTS, Answer, Outcome
from sagas.definition.outcomes import Rejected, TryAgain
from sagas.runtime import headers
from sagas.runtime.attempts import Job
from sagas.runtime.celery import internals
from sagas.runtime.logs import without_text

# Whatever the app's defaults and its base class say.
OPTIONS = {
    "bind": True,
    "typing": False,
    "autoretry_for": (),
    "ignore_result": True,
    "store_errors_even_if_ignored": False,
}
Body = Callable[[], tuple[Answer, BaseException | None]]  # with its unexpected error

logs_tracebacks = False  # with their text, for `sagas dev`


class AttemptFailed(Exception):
    """Marks a task as failed in Flower. It holds the outcome, and an error's type and line."""


class Ended(NamedTuple):
    """As Flower shows it."""

    text: str
    has_failed: bool

    def shown(self) -> str:
        if self.has_failed:
            raise AttemptFailed(self.text)
        return self.text


class Attempt:
    def __init__(self, task_id: str, args: tuple[Any, ...], lookup: bool, body: Body) -> None:
        """`args` begin with the run's id and the operation."""
        self.id, self.args, self._lookup, self._body = task_id, args, lookup, body
        self._answer: Answer | None = None
        self._error: BaseException | None = None
        self._described = ""

    def run(self, task: Task, stored_headers: str, **request: Any) -> Ended:
        own = headers.decoded(stored_headers)
        request = {**own, **request, "id": self.id, "root_id": self.args[0], "headers": own}
        # In a copy, so that what a `task_prerun` handler sets does not reach the next run.
        context = copy_context()
        context.run(_current.set, self)
        result = context.run(internals.run_in_place, task, self.args, request)
        if (answer := self._answer) is None:
            return Ended(type(result).__name__, True)
        text = str(answer.outcome)
        if self._error:  # then an unknown outcome's reason is its type and line
            is_unknown = answer.outcome is Outcome.UNKNOWN
            text += f": {answer.reason if is_unknown else type(self._error).__name__}"
        return Ended(text, self._has_failed(answer.outcome))

    def call(self, task: Task) -> str:
        self._answer, self._error = self._body()
        if self._error and not isinstance(self._error, Rejected | TryAgain | Retry):
            self._described = without_text(self._error)  # before Celery's frames are added
            raise self._error if isinstance(self._error, Exception) else AttemptFailed("cancelled")
        # Celery's record of an exception costs as much as four steps.
        if self._has_failed(self._answer.outcome) and _is_watched(task):
            raise Ignore  # which is neither a success nor a bug
        return str(self._answer.outcome)

    def log_line(self, error: BaseException) -> str:
        what = f"run={self.args[0]} step={self.args[1]} raised"
        if logs_tracebacks and self._answer and self._answer.error:
            return f"{what}:\n{self._answer.error}"
        return f"{what}: {self._described or without_text(error)}"

    def _has_failed(self, outcome: Outcome) -> bool:
        answers = self._lookup and outcome in (Outcome.NOT_DONE, Outcome.REJECTED)
        return not (answers or outcome in (*EFFECTS, Outcome.AGAIN, Outcome.HANDED_BACK))


_current: ContextVar[Attempt | None] = ContextVar("sagas_attempt", default=None)


def body(task: Task, *_: Any, **__: Any) -> str:
    """Of each task that stands for attempts."""
    attempt = _current.get()
    return attempt.call(task) if attempt and attempt.id == task.request.id else "dropped"


def run_job(task: Task, job: Job, perform: Callable[[], Answer], **request: Any) -> Ended:
    def performed() -> tuple[Answer, BaseException | None]:
        return perform(), job.call.error if job.call else None

    run, name = job.run, job.operation
    attempt = Attempt(job.id, (run.id, name, job.claim.number), job.lookup, performed)
    retries = 0 if job.lookup else max(0, run.operations[name].spent - 1)
    return attempt.run(task, headers.stored_in(run), retries=retries, **request)


def _is_watched(task: Task) -> bool:
    has_hook = type(task).on_success is not Task.on_success
    has_hook = has_hook or type(task).after_return is not Task.after_return
    return bool(has_hook or signals.task_success.receivers or signals.task_postrun.receivers)


def _leave_text_out(record: LogRecord) -> bool:
    attempt, data = _current.get(), getattr(record, "data", None)
    if attempt and data and data.get("id") == attempt.id and "traceback" in data:
        error = sys.exception()
        if error and not isinstance(error, Ignore):
            record.msg, record.args, record.exc_info = "%s", (attempt.log_line(error),), None
            data.update(exc=type(error).__name__, traceback="")
    return True


internals.rewrite_failure_logs(_leave_text_out)
