"""Sagas on Celery, in which an unknown outcome is never guessed at."""

from sagas.api.run import Run, get
from sagas.api.saga import Saga
from sagas.api.status import Status
from sagas.core.errors import (
    ConfigurationError,
    Conflict,
    DefinitionError,
    InvalidInput,
    NotFound,
    Refused,
    SagaError,
    SchemaError,
)
from sagas.core.state import State
from sagas.definition.context import Context
from sagas.definition.options import Retry
from sagas.definition.outcomes import Done, NotDone, Rejected, TryAgain, Unknown
from sagas.definition.steps import Step, step
from sagas.runtime.installation import install

__all__ = [
    "ConfigurationError",
    "Conflict",
    "Context",
    "DefinitionError",
    "Done",
    "InvalidInput",
    "NotDone",
    "NotFound",
    "Refused",
    "Rejected",
    "Retry",
    "Run",
    "Saga",
    "SagaError",
    "SchemaError",
    "State",
    "Status",
    "Step",
    "TryAgain",
    "Unknown",
    "get",
    "install",
    "step",
]
