"""Calls a handler with what it names, and turns whatever comes of that into an answer."""

import inspect
from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from traceback import extract_tb
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from sagas.core import keys
from sagas.core.errors import InvalidInput, SagaError
from sagas.core.events import Answer, Outcome
from sagas.core.plan import COMPENSATE, handler_of, step_of
from sagas.core.state import Attempt, Claim, Phase, RunState
from sagas.definition.blueprint import Blueprint
from sagas.definition.codec import Storage
from sagas.definition.context import Context
from sagas.definition.outcomes import Done, NotDone, Rejected, TryAgain, Unknown
from sagas.definition.secrets import scrubbed

if TYPE_CHECKING:
    from sqlalchemy import Connection

MAX_REASON = 1000


class Call:
    """One claim's call. Making it binds the arguments, and raises if they cannot be bound."""

    def __init__(
        self, saga: Blueprint, storage: Storage, run: RunState, input: str, name: str, claim: Claim
    ) -> None:
        self._saga, self._storage, self._run = saga, storage, run
        self._name, self._claim = name, claim
        self._lookup = not isinstance(claim, Attempt)
        self._secrets: list[Any] = []
        placed = saga.operations[handler_of(name)]
        self._operation = placed.operation
        handler = placed.operation.reconciler if self._lookup else placed.operation.handler
        assert handler, "a worker takes only lookups whose reconciler it has"
        self._handler = handler
        self._sources = {each: placed.bind.get(each, each) for each in handler.parameters}
        needs_input = saga.input.fields & self._sources.values()
        self._input = from_json(input) if needs_input else {}
        self._arguments = {
            parameter: self._argument(parameter, source)
            for parameter, source in self._sources.items()
            if source != "ctx"
        }
        self.error: BaseException | None = None

    def __call__(
        self, finish: Callable[[Awaitable[Any]], Any], connection: "Connection | None" = None
    ) -> Answer:
        """`finish` runs a coroutine to its end."""
        for parameter, source in self._sources.items():
            if source == "ctx":
                self._arguments[parameter] = self._context(connection)
        try:
            said = self._handler.function(**self._arguments)
            if inspect.isawaitable(said):
                said = finish(said)
        except (Exception, CancelledError) as error:
            said = error
        return self._answer(said)

    def _answer(self, said: object) -> Answer:
        match said:
            case Rejected():
                return Answer(Outcome.REJECTED, self._text(said.reason))
            case TryAgain():
                return Answer(Outcome.TRY_AGAIN, "TryAgain", after=said.after)
            case Unknown():
                return Answer(Outcome.UNKNOWN, self._text(said.reason))
            case NotDone():
                return Answer(Outcome.NOT_DONE, "NotDone")
            case BaseException():
                return self._classified(said)
            case Done():
                said = said.value
            case _ if self._lookup:
                kind = type(said).__name__
                return Answer(Outcome.UNKNOWN, f"the reconciler gave a {kind}, not Done or NotDone")
        try:
            return Answer(
                Outcome.DONE, value=encode_result(self._saga, self._name, said, self._storage)
            )
        except Exception as error:
            return Answer(Outcome.DONE, describe(error))

    def _classified(self, error: BaseException) -> Answer:
        meanings = {} if self._lookup else self._operation.meanings
        listed = next((meanings[kind] for kind in type(error).__mro__ if kind in meanings), None)
        if listed:
            outcome = Outcome.REJECTED if listed == "rejects" else Outcome.TRY_AGAIN
            return Answer(outcome, type(error).__name__)
        self.error = error
        frames = extract_tb(error.__traceback__)[1:]
        if isinstance(error, SagaError):
            return Answer(Outcome.UNKNOWN, self._text(str(error)))
        place = f" at {Path(frames[0].filename).name}:{frames[0].lineno}" if frames else ""
        return Answer(Outcome.UNKNOWN, type(error).__name__ + place)

    def _text(self, reason: str) -> str:
        return clipped(scrubbed(reason, self._secrets))

    def _argument(self, parameter: str, source: str) -> Any:
        keyring = self._storage.keyring
        undoes = source == "result" and self._name.endswith(COMPENSATE)
        if not undoes and source in self._saga.input.fields:
            return self._saga.input.field(self._input, source, keyring, self._secrets)
        step = step_of(self._name) if undoes else source
        operation = self._run.operations.get(step)
        if operation and operation.phase is Phase.DONE and operation.result is not None:
            if step not in self._saga.steps:
                raise InvalidInput(f"the step {step} is no longer defined; retire it instead")
            return self._saga.steps[step].codec.decode(operation.result, keyring, self._secrets)
        if self._handler.accepts_none(parameter):
            return None
        raise InvalidInput(f"{self._handler.name} names {source!r}, which this run does not have")

    def _context(self, connection: "Connection | None") -> Context:
        run, name, claim = self._run, self._name, self._claim
        action = run.operations[step_of(name) if name.endswith(COMPENSATE) else name]
        return Context(
            run_id=run.id,
            step=step_of(name),
            attempt=len(run.operations[name].attempts) if self._lookup else claim.number,
            command_key=keys.command_key(run.id, name, claim.number, self._lookup),
            idempotency_key=keys.idempotency_key(run.id, name, claim.key),
            action_key=keys.idempotency_key(run.id, action.name, action.key),
            deadline=datetime.fromtimestamp(claim.deadline, UTC),
            _connection=connection,
        )


def encode_result(
    saga: Blueprint, operation: str, value: object, storage: Storage, as_json: bool = False
) -> str:
    # Nothing can name the result of a compensation or a hook, so none is kept.
    if operation not in saga.steps:
        return "null"
    codec = saga.steps[operation].codec
    return codec.encode(codec.validate(value, storage, as_json), storage)


def describe(error: BaseException) -> str:
    """Our own messages hold no values. Anyone else's might."""
    return str(error) if isinstance(error, SagaError) else type(error).__name__


def clipped(reason: str) -> str:
    return reason[:MAX_REASON].encode(errors="replace").decode()
