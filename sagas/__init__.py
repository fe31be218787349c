"""Sagas on Celery, in which an unknown outcome is never guessed at."""

from sagas.api.flow import Flow
from sagas.api.remote import participant, reply, reply_async
from sagas.api.run import Run, get, get_async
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
from sagas.core.state import Failure, State
from sagas.definition.context import Context
from sagas.definition.options import Retry
from sagas.definition.outcomes import (
    Accepted,
    Again,
    Done,
    Finish,
    NotDone,
    Rejected,
    TryAgain,
    Unknown,
)
from sagas.definition.providers import Provider
from sagas.definition.steps import Step, step
from sagas.runtime.celery.installation import install
from sagas.runtime.remote.barrier import Barrier

__all__ = [
    "Accepted",
    "Again",
    "Barrier",
    "ConfigurationError",
    "Conflict",
    "Context",
    "DefinitionError",
    "Done",
    "Failure",
    "Finish",
    "Flow",
    "InvalidInput",
    "NotDone",
    "NotFound",
    "Provider",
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
    "get_async",
    "install",
    "participant",
    "reply",
    "reply_async",
    "step",
]
