"""Log lines hold ids and states: no payload, and no exception text, which may quote one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

from sagas.core.errors import SagaError
from sagas.core.events import Effects
from sagas.core.run import RunState
from sagas.store.failures import UNAVAILABLE, describe_error

logger = logging.getLogger("sagas")

_LINE = (
    "run=%(run_id)s saga=%(saga)s step=%(step)s attempt=%(attempt)s event=%(event)s state=%(state)s"
)
_LEVELS = {"parked": logging.ERROR, "unknown": logging.WARNING}


def log_transitions(run: RunState, effects: Effects) -> None:
    is_verbose = logger.isEnabledFor(logging.INFO)
    for entry in effects.history:
        if is_verbose or entry.event in _LEVELS:
            level = _LEVELS.get(entry.event, logging.INFO)
            fields = {
                "run_id": run.id,
                "saga": run.plan.saga,
                "step": entry.operation or "-",
                "attempt": entry.attempt or "-",
                "event": str(entry.event),
                "state": str(entry.state),
            }
            logger.log(level, _LINE, fields, extra=fields)


def without_text(error: BaseException) -> str:
    """The error's type and where it was raised."""
    frames = "".join(
        f'\n  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in walk_tb(error.__traceback__)
    )
    return describe_error(error) + frames


def log_error(what: str, error: BaseException) -> None:
    logger.error("%s: %s", what, without_text(error))


def log_damage(run_id: str, error: BaseException) -> None:
    if isinstance(error, UNAVAILABLE):  # nothing is wrong with the run, so nobody need be paged
        logger.warning("run=%s waits for the database (%s)", run_id, describe_error(error))
    else:
        log_error(f"run={run_id} cannot be read or changed", error)


@contextmanager
def fatal() -> Iterator[None]:
    """At start-up, where Celery would log our error and go on."""
    try:
        yield
    except SagaError as error:
        raise SystemExit(f"celery-sagas: {error}") from None
